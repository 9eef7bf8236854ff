"""`gradients`, `training`, `generate` and `checkpoint` pass right splits, and fail for each kind of fault."""

import pytest
import torch

from shardparity.cases.checks import CHECKS
from shardparity.subjects.objective import objective


@pytest.fixture
def verdict(shardparity):
    def run(check, parallelizer, *words, model="BertForMaskedLM", axis="--tp"):
        words = ("--checks", check, "--parallelizer", parallelizer, *words)
        return shardparity("check", model, axis, 2, *words).result

    return run


@pytest.mark.parametrize(
    "model", ["LlamaForCausalLM", pytest.param("T5ForConditionalGeneration", marks=pytest.mark.slow)]
)
def test_the_default_checks_pass_on_two_splits_at_once(shardparity, model):
    finished = shardparity("check", model, "--pp", 2, "--tp", 2)
    outcomes = {result["check"]: result["outcome"] for result in finished.results}
    assert outcomes == {check: "pass" for check in CHECKS if check != "dropout" or "T5" in model}


@pytest.mark.parametrize(
    "words",
    [
        "--pp 2 --schedule 1f1b --microbatches 3 --training pad=left",
        "--pp 2 --schedule zero-bubble --training recompute=true",
        '--pp 2 --schedule interleaved --training stage_inputs=[["input_ids","attention_mask"],["labels"]]',
        "--pp 2 --dtype float16 --training optimizer=sgd",
        "--dp 2 --training zero=1 --dtype bfloat16",
        "--dp 2 --training zero=2 --training batch_size=1 --training lr_schedule=linear",
        "--dp 2 --training zero=3 --training recompute=true",
    ],
)
def test_training_passes_with_each_option(shardparity, words):
    assert shardparity("check", "LlamaForCausalLM", "--checks", "training", *words.split()).outcomes == ["pass"]


@pytest.mark.parametrize(
    ("model", "axis"), [("ReformerModelWithLMHead", "--pp"), ("ReformerModel", "--fsdp"), ("BigBirdModel", "--tp")]
)
def test_gradients_of_reversible_and_random_attention(verdict, model, axis):
    assert verdict("gradients", "builtin", model=model, axis=axis)["outcome"] == "pass"


@pytest.mark.parametrize(
    ("check", "split", "axis"),
    [
        ("gradients", "splits:replicated", "--dp"),
        ("gradients", "splits:dtensor_mlp", "--tp"),
        ("training", "splits:fully_sharded", "--fsdp"),
        ("training", "training_faults:plain_shards", "--tp"),
        ("checkpoint", "training_faults:plain_shards", "--tp"),
    ],
)
def test_a_plain_function_gets_the_training_checks(verdict, check, split, axis):
    assert verdict(check, split, axis=axis)["outcome"] == "pass"


@pytest.mark.parametrize(
    ("split", "named"),
    [
        ("gradient_doubled", "gradient of bert.encoder.layer.0.output.dense.weight on rank 0"),
        ("gradient_wrong_on_one_rank", "gradient of bert.encoder.layer.0.output.dense.bias on rank 1"),
        ("gradient_missing", "gradient of bert.encoder.layer.0.output.dense.bias on rank 0: is None"),
        ("frozen_layer_thawed --skip-calls eager", "gradient of bert."),
        ("accumulated_gradient_summed_again", "accumulated gradient of bert.embeddings.LayerNorm.weight"),
        ("new_length_erases_gradients", "accumulated gradient of "),
        ("plain_shards --option sums_input_gradients=false", "gradient of bert.embeddings"),
    ],
)
def test_wrong_gradients_are_a_mismatch(verdict, split, named):
    name, *words = split.split()
    result = verdict("gradients", f"training_faults:{name}", *words)
    assert result["outcome"] == "mismatch"
    assert result["message"].startswith(named)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("fault", "outcome"), [("Trainer", "pass"), ("NeverUpdates", "mismatch")])
def test_a_twin_that_never_updates_fails_in_every_dtype(verdict, dtype, fault, outcome):
    result = verdict(
        "training", "training_faults:Faulty", "--option", f"fault={fault}", "--dtype", dtype, axis="--fsdp"
    )
    assert result["outcome"] == outcome
    assert any(finding["value"].startswith("update of") for finding in result["findings"]) == (outcome != "pass")


@pytest.mark.parametrize(
    ("check", "fault", "words", "value"),
    [
        ("training", "OneShardNeverUpdates", "", "loss"),
        ("training", "ClipsByItsOwnShards", "", "clipping norm"),
        ("gradients", "MeanOfMeans", "", "gradient of bert.embeddings.word_embeddings.weight"),
        ("training", "ScalesDrift", "--dtype float16", "loss scales"),
        ("training", "RecomputesWithNewMasks", "--training recompute=true", "the first gradient that recomputation"),
        ("training", "MovesFrozenWeights", "", "update of bert.encoder.layer.2.attention.self.key.bias"),
        ("checkpoint", "NeverPrunes", "", "checkpoints kept"),
        ("checkpoint", "SavesItsOwnHeadCount", "", "lost by from_pretrained"),
        ("checkpoint", "ForgetsAdamsStep", "", "changed by loading under the same plan"),
        ("checkpoint", "ForgetsItsProgress", "", "changed by loading unsplit"),
        ("checkpoint", "MergesOneRanksShards", "", "lost by from_pretrained"),
    ],
)
def test_a_fault_in_the_trainer_is_a_mismatch(verdict, check, fault, words, value):
    result = verdict(check, "training_faults:Faulty", "--option", f"fault={fault}", *words.split(), axis="--fsdp")
    assert result["outcome"] == "mismatch"
    assert any(finding["value"].startswith(value) for finding in result["findings"])


@pytest.mark.parametrize(
    ("fault", "words"), [("IgnoresRecompute", "--training recompute=true"), ("IgnoresPrecision", "--dtype bfloat16")]
)
def test_an_option_that_was_ignored_does_not_pass(verdict, fault, words):
    words = ("--option", f"fault={fault}", *words.split())
    assert verdict("training", "training_faults:Faulty", *words, axis="--fsdp")["outcome"] == "inconclusive"


@pytest.mark.parametrize(("fault", "outcome"), [("Trainer", "pass"), ("LosesBuffers", "mismatch")])
def test_batch_statistics_must_come_back(verdict, fault, outcome):
    words = ("training_faults:FaultyWhole", "--option", f"fault={fault}")
    assert verdict("checkpoint", *words, model="DetrModel", axis="--fsdp")["outcome"] == outcome


def test_randomness_that_cannot_be_switched_off_is_not_blamed_on_the_split(verdict):
    assert verdict("gradients", "builtin", model="training_faults:unsteady", axis="--dp")["outcome"] == "unavailable"


@pytest.mark.parametrize(("model", "is_said"), [("CLIPModel", True), ("BertForMaskedLM", False), ("GPT2Model", False)])
def test_the_result_says_where_microbatching_changes_the_loss(verdict, model, is_said):
    result = verdict("gradients", "builtin", model=model, axis="--pp")
    assert result["outcome"] == "pass"
    assert any("micro-batched alike" in note for note in result["notes"]) == is_said


@pytest.mark.parametrize(
    ("split", "value"),
    [
        ("generating", None),
        ("generating|padding forgotten", "greedy logits"),
        ("generating|same tokens from other logits", "greedy logits"),
        ("generating|beams not reordered", "beam logits"),
        ("generating|never samples", "sampling takes other tokens than the likeliest"),
        ("leaves_seeding_to_the_script", None),
        ("ranks_sample_apart", "ranks that are seeded apart sample the same tokens"),
        ("RanksSampleApart", "ranks that are seeded apart sample the same tokens"),
    ],
)
def test_generation(verdict, split, value):
    name, _, fault = split.partition("|")
    words = ("--option", f"fault={fault}") if fault else ()
    result = verdict("generate", f"training_faults:{name}", *words, model="LlamaForCausalLM")
    assert result["outcome"] == ("mismatch" if value else "pass")
    assert [finding["value"] for finding in result["findings"][:1]] == [value] * bool(value)


def test_replicas_that_finish_apart(verdict):
    assert (
        verdict("generate", "training_faults:sharded_decoder", model="LlamaForCausalLM", axis="--fsdp")["outcome"]
        == "pass"
    )
    assert verdict("generate", "builtin", model="WhisperForConditionalGeneration", axis="--fsdp")["outcome"] == "pass"


def test_a_model_that_favours_its_image_placeholder_makes_every_search(verdict):
    result = verdict("generate", "builtin", model="own_models:fond_of_its_placeholder", axis="--fsdp")
    assert (result["outcome"], result["calls_left_out"]) == ("pass", {})


def test_a_routers_loss_that_leads_a_tuple_is_not_all_that_is_trained():
    router_loss, logits = torch.tensor(2.0, requires_grad=True), torch.ones(1, 3, 4, requires_grad=True)
    objective((router_loss, logits), {"return_dict": False}).backward()
    assert router_loss.grad and logits.grad.any()
    assert objective((router_loss, logits), {"return_dict": False, "labels": torch.ones(1, 3)}) == 2


def test_generate_is_a_counted_skip_where_it_does_not_apply(shardparity):
    assert shardparity("check", "BertModel", "--checks", "generate").outcomes == ["unavailable"]
    assert shardparity("check", "BertModel", "--checks", "generate,forward").outcomes == ["unavailable", "pass"]


def test_training_settings_are_in_the_id_and_the_command(shardparity):
    words = ("--checks", "forward,gradients", "--training", "batch-size=2")
    forward, gradients = shardparity("check", "GPT2Model", *words).results
    assert (forward["variant"], gradients["variant"]) == ("", "batch_size=2")
    assert "--training batch_size=2" in gradients["command"]


@pytest.mark.parametrize(
    "words",
    [
        "ResNetForImageClassification --pp 2",
        "LlamaForCausalLM --fsdp 2 --dtype float16 --training recompute=true",
    ],
)
def test_checkpoint_is_judged_alike_alone_and_with_the_runs_that_training_leaves_it(shardparity, words):
    def judged(checks):
        result = shardparity("check", *words.split(), "--checks", checks).results[-1]
        return {key: value for key, value in result.items() if key not in ("seconds", "cost")}

    alone = judged("checkpoint")
    assert (alone["outcome"], alone) == ("pass", judged("training,checkpoint"))


def test_a_model_with_no_float_output_is_unavailable_for_training_and_no_error(shardparity):
    result = shardparity("check", "WavTokenizerEncoderModel", "--fsdp", 2, "--checks", "gradients").result
    assert (result["outcome"], "no float values" in result["message"]) == ("unavailable", True)
