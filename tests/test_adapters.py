"""The adapters pass what is right, and find the faults that their subjects have in the pinned versions."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest

pinned = pytest.mark.skipif(version("transformers") != "5.27.1", reason="these are faults of transformers 5.27.1")


def native(shardparity, model, axis, checks, *words):
    words = ("--parallelizer", "transformers", "--checks", checks, "--timeout", 120, *words)
    return shardparity("check", f"{model}ForCausalLM", axis, 2, *words, diagnosis=True)


@pytest.mark.parametrize(
    ("model", "axis", "check"),
    [("Llama", "--tp", "checkpoint"), ("Mixtral", "--ep", "gradients"), ("Llama", "--fsdp", "generate")],
)
def test_what_transformers_does_right_passes(shardparity, model, axis, check):
    assert native(shardparity, model, axis, check).outcomes == ["pass"]


def test_what_a_plain_load_changes_is_not_blamed_on_the_split(shardparity):
    assert native(shardparity, "Youtu", "--tp", "forward").outcomes == ["pass"]


def test_a_model_without_a_plan_is_declined(shardparity):
    assert native(shardparity, "Llama", "--ep", "forward").result["message"] == "LlamaForCausalLM declares no ep_plan"


@pinned
def test_a_missing_loss_does_not_mask_wrong_logits(shardparity):
    result = native(shardparity, "Granite", "--pp", "forward").result
    assert {"loss", "logits"} <= set(result["wrong"])
    assert result["diagnosis"]["module"] == "model.layers.2"
    assert result["diagnosis"]["patterns"] == {"constant-factor": "right but for a constant factor of 1.5"}


@pinned
@pytest.mark.parametrize("checks", ["generate,checkpoint", "generate,training,checkpoint"])
def test_the_pipelines_cache_and_save(shardparity, checks):
    results = {each["check"]: each for each in native(shardparity, "Llama", "--pp", checks).results}
    generate, checkpoint = results["generate"], results["checkpoint"]
    assert set(generate["diagnosis"]["patterns"]) == {"padded-rows", "second-step"}
    assert "uncached logits" not in generate["wrong"]
    assert "lm_head.weight (missing)" in checkpoint["message"]
    # After `training` it takes the unsplit runs of that check, and must learn from them that there is a loss.
    assert (checkpoint["outcome"], "loss" in checkpoint["wrong"]) == ("mismatch", True)


@pinned
def test_the_shipped_expectations_list_a_fault_of_accumulation(shardparity):
    finished = native(shardparity, "Qwen3", "--tp", "forward,gradients", "--expectations", "transformers")
    assert (finished.status, finished.outcomes) == (0, ["pass", "mismatch"])
    assert "accumulated gradient of model.layers.*.self_attn.q_norm.weight" in finished.results[1]["wrong"]


def test_the_tracer(shardparity):
    words = ("--parallelizer", "torch-tracer", "--checks", "forward,generate")
    assert shardparity("check", "LlamaForCausalLM", *words).outcomes == ["pass", "unsupported"]


def test_a_schedule_is_not_asked_for_the_hidden_states_of_earlier_stages(shardparity):
    # The tracer cannot receive the mask that a model expands for itself.
    words = ("--parallelizer", "torch-tracer", "--checks", "gradients", "--skip-calls", "no-mask,long,frozen,eager")
    result = shardparity("check", "BertForSequenceClassification", *words, varied=True).result
    assert (result["outcome"], any("return_dict" in call for call in result["calls"])) == ("pass", True)


@pytest.mark.skipif(find_spec("deepspeed") is not None, reason="DeepSpeed is installed")
def test_deepspeed_says_how_to_install_it(shardparity):
    finished = shardparity("check", "LlamaForCausalLM", "--tp", 2, "--parallelizer", "deepspeed")
    assert (finished.status, "shardparity[deepspeed]" in finished.err) == (2, True)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("deepspeed") is None, reason="run: tox -e deepspeed")
def test_deepspeed_splits_for_inference_and_for_training(shardparity):
    words = ("--tp", 2, "--parallelizer", "deepspeed", "--checks", "forward,gradients,training,generate,checkpoint")
    finished = shardparity("check", "LlamaForCausalLM", *words)
    assert finished.outcomes == ["pass", "pass", "pass", "mismatch", "unsupported"]
    assert finished.results[3]["wrong"] == ["ranks that are seeded apart sample the same tokens"]


def test_a_pipelines_own_schedule_gets_no_call_that_it_could_not_make(shardparity):
    def kinds(parallelizer):
        words = ("--parallelizer", parallelizer, "--checks", "gradients", "--skip-calls", "long,eager,many-rows")
        result = shardparity("check", "GPT2LMHeadModel", *words).result
        return result["outcome"], any("two forward passes" in call for call in result["calls"])

    assert (kinds("builtin"), kinds("ways_in:OwnSchedule")) == (("pass", True), ("pass", False))
