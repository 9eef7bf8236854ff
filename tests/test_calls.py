"""A pass holds for the calls that users really make, and a failure says which call it was."""

import shlex
from dataclasses import replace

import pytest

from shardparity.config.call_kinds import TURNS
from shardparity.config.settings import Settings
from shardparity.run.session import Session
from shardparity.workers.reference_runs import Reference

LLAMA, BERT, LLAVA = "LlamaForCausalLM", "BertForMaskedLM", "LlavaForConditionalGeneration"
# The long calls take most of the time, and a fault that is caught without them is caught with them.
SHORT = ("--skip-calls", "long")


@pytest.fixture
def verdict(shardparity):
    def run(split, check, *words, model=LLAMA, axis="--tp"):
        words = ("--parallelizer", f"sometimes_wrong:{split}", "--checks", check, *words)
        return shardparity("check", model, axis, 2, *words, varied=True).result

    return run


@pytest.mark.parametrize(
    ("model", "axis", "split", "check", "call"),
    [
        (LLAMA, "--tp", "sees_the_future", "forward", "no mask"),
        (BERT, "--tp", "mask_made_from_the_pad_id", "forward", "no mask"),
        (LLAMA, "--tp", "lone_row_not_summed", "forward", "one row"),
        (LLAMA, "--tp", "positions_wrap --option at=4096", "forward", "positions up to"),
        (LLAMA, "--tp", "embeddings_summed_again", "forward", "inputs_embeds"),
        (LLAMA, "--tp", "one_position_for_a_chunk", "forward", "3 tokens on the cache"),
        (LLAMA, "--fsdp", "count_not_passed_on", "forward", "num_items_in_batch"),
        (LLAMA, "--fsdp", "frequencies_rounded --dtype bfloat16", "forward", "positions up to"),
        (LLAMA, "--fsdp", "weight_kept_until_backward", "forward", "after load_state_dict"),
        pytest.param(LLAMA, "--tp", "last_chunk_of_the_loss_lost", "gradients", "1152 tokens", marks=pytest.mark.slow),
        (LLAMA, "--tp", "angles_under_autocast --dtype bfloat16", "forward", "under autocast"),
        (LLAVA, "--fsdp", "one_picture_a_row", "forward", "two pictures"),
        (LLAVA, "--fsdp", "feature_layer_not_passed_on", "forward", "vision_feature_layer=-1"),
        (LLAMA, "--tp", "one_buffer_for_activations", "gradients", "two forward passes"),
        (LLAMA, "--tp", "embeddings_detached", "gradients", "the inputs' gradients"),
        (LLAMA, "--tp", "penalty_not_passed_on", "generate", "penalties"),
        (LLAMA, "--tp", "generation_config_reset", "generate", "generation config"),
    ],
)
def test_a_fault_in_one_kind_of_call_is_a_mismatch_that_names_it(verdict, model, axis, split, check, call):
    name, *words = split.split()
    result = verdict(name, check, *words, *(() if call == "1152 tokens" else SHORT), model=model, axis=axis)
    assert result["outcome"] == "mismatch"
    assert call in result["findings"][0]["call"]
    assert f"[call: {result['findings'][0]['call']}]" in result["message"]
    assert not any("@" in name for name in result["wrong"])


@pytest.mark.parametrize(
    ("model", "axis", "split", "check", "value"),
    [
        ("FuyuForCausalLM", "--fsdp", "patches_not_passed_on", "forward", "logits"),
        ("Qwen3ForCausalLM", "--tp", "queries_cut_by_the_hidden_size", "forward", "logits"),
        (LLAMA, "--tp", "labels_shifted_in_place", "forward", "overwritten arguments"),
        (LLAMA, "--tp", "one_layer_learns_nothing", "gradients", "gradient of model.layers.2."),
        ("RecurrentGemmaForCausalLM", "--fsdp", "attention_left_frozen", "gradients", "gradient of model.layers.2."),
        ("ResNetModel", "--fsdp", "statistics_never_kept", "training", "trained buffer embedder."),
        ("sometimes_wrong:adapted", "--tp", "adapter_split --option fault=scale", "forward", "output"),
        ("sometimes_wrong:adapted", "--tp", "adapter_split --option fault=sum", "gradients", "gradient of down."),
    ],
)
def test_the_usual_calls_hide_nothing_behind_a_coincidence(verdict, model, axis, split, check, value):
    name, *words = split.split()
    result = verdict(name, check, *words, "--skip-calls", "varied", model=model, axis=axis)
    assert (result["outcome"], result["findings"][0]["value"][: len(value)]) == ("mismatch", value)


def test_what_is_kept_for_inference_must_follow_the_optimizer(verdict):
    assert verdict("head_copied_for_inference", "training")["message"].startswith("evaluation loss")


def test_hidden_states_are_asked_for_in_training_too(verdict):
    result = verdict("no_states_in_training", "gradients", *SHORT)
    assert (result["outcome"], "is missing" in result["message"]) == ("mismatch", True)
    assert "output_hidden_states" in result["message"]


def test_master_weights_are_weighed_against_master_weights(verdict):
    evidence = verdict("right", "training", "--dtype", "bfloat16")["evidence"]
    assert max(evidence["rank_bytes"]) < evidence["whole_bytes"]


def test_a_checkpoint_is_loaded_into_a_twin_that_has_run(verdict):
    assert verdict("weight_kept_until_backward", "checkpoint", axis="--fsdp")["message"].startswith("resumed loss")


@pytest.mark.parametrize(
    ("model", "axis", "split", "check"),
    [
        pytest.param(LLAMA, "--fsdp", "recomputing", "gradients", marks=pytest.mark.slow),
        pytest.param(
            LLAMA,
            "--fsdp",
            "frequencies_rounded --dtype bfloat16 --option is_wrong=false",
            "forward",
            marks=pytest.mark.slow,
        ),
        ("Qwen3ForCausalLM", "--tp", "queries_cut_by_the_hidden_size --option is_wrong=false", "forward"),
        (LLAMA, "--tp", "right", "generate"),
        pytest.param(LLAVA, "--fsdp", "whole_model_sharded", "forward", marks=pytest.mark.slow),
        ("ResNetModel", "--fsdp", "whole_model_sharded", "training"),
        ("sometimes_wrong:adapted", "--tp", "adapter_split", "gradients"),
    ],
)
def test_the_right_twins_pass(verdict, model, axis, split, check):
    name, *words = split.split()
    assert verdict(name, check, *words, model=model, axis=axis)["outcome"] == "pass"


def test_a_wrong_value_is_a_mismatch_though_a_later_call_raises(verdict):
    result = verdict("wrong_and_refuses_one_row", "forward", model=BERT)
    assert result["outcome"] == "mismatch"
    assert {"logits", "error"} <= set(result["wrong"])
    assert "each rank needs a row" in result["message"]
    assert "--skip-calls one-row" not in result["message"]


def test_a_call_that_a_split_cannot_take_is_left_out_by_the_setting_that_its_message_names(verdict, shardparity):
    failed = verdict("refuses_one_row", "forward", model=BERT)
    assert (failed["outcome"], "[call: one row, " in failed["message"]) == ("error", True)
    assert "--skip-calls one-row," in failed["message"]

    passed = verdict("refuses_one_row", "forward", "--skip-calls", "one-row", model=BERT)
    assert (passed["outcome"], passed["id"], passed["skip_calls"]) == ("pass", failed["id"], ["one-row"])
    assert not any("one row" in call for call in passed["calls"])
    assert any("no mask" in call for call in passed["calls"])
    assert shardparity(*shlex.split(passed["command"])[1:]).result["calls"] == passed["calls"]


@pytest.mark.parametrize(
    ("model", "checks", "sides"),
    [
        (LLAMA, "forward,gradients,training,generate", "left"),
        (LLAVA, "forward,generate", "left"),
        (BERT, "forward,gradients", "right"),
        ("T5ForConditionalGeneration", "forward,generate", "left+right"),
        ("Wav2Vec2ForCTC", "gradients", "right"),
    ],
)
def test_padding_that_is_skipped_is_in_no_call(shardparity, model, checks, sides):
    words = (model, "--fsdp", 2, "--parallelizer", "sometimes_wrong:refuses_padding", "--option", f"sides={sides}")
    skipped = ",".join(f"{side}-padding" for side in sides.split("+"))
    assert set(shardparity("check", *words, "--checks", checks).outcomes) == {"error"}
    passed = shardparity("check", *words, "--checks", checks, "--skip-calls", f"{skipped},long", varied=True)
    assert set(passed.outcomes) == {"pass"}


@pytest.mark.parametrize(("skipped", "other"), [("left", "right"), ("right", "left")])
def test_the_usual_calls_keep_the_padding_that_is_not_skipped(verdict, skipped, other):
    words = ("--option", f"sides={other}", "--skip-calls", f"varied,{skipped}-padding")
    assert f"padded on the {other}" in verdict("refuses_padding", "forward", *words, axis="--fsdp")["message"]


@pytest.mark.parametrize("name", ["HubertForCTC", "MobileBertForSequenceClassification"])
@pytest.mark.slow
def test_a_close_call_is_judged_on_more_runs(shardparity, name):
    """The rounding of one loss or logit scales every gradient, and a few runs may all happen to have little."""
    assert shardparity("check", name, "--tp", 2, "--checks", "gradients", varied=True).result["ratio"] < 7


@pytest.mark.slow
def test_a_close_call_in_16_bits_is_judged_on_more_runs(shardparity):
    """On three runs, one of this right split's 2,830 values has a ratio of 3.3."""
    words = ["DetrModel", "--tp", 2, "--checks", "gradients", "--dtype", "bfloat16"]
    assert shardparity("check", *words, varied=True).outcomes == ["pass"]


def test_a_misspelt_kind_is_refused(shardparity):
    finished = shardparity("check", BERT, "--skip-calls", "one-rows")
    assert (finished.status, "did you mean 'one-row'?" in finished.err) == (2, True)


def test_a_call_that_the_unsplit_model_cannot_make_is_counted(shardparity):
    result = shardparity("check", "FunnelModel", "--checks", "forward", varied=True).result
    assert result["outcome"] == "pass"
    assert any("one token" in call for call in result["calls_left_out"])
    assert not result["calls_left_out"].keys() & set(result["calls"])


def test_an_expectation_holds_whichever_calls_show_its_value(verdict, folder):
    entry = 'case = "*"\noutcome = "mismatch"\nvalues = ["loss"]\nreason = "known"'
    (folder / "known.toml").write_text(f"[[expect]]\n{entry}\n")
    result = verdict("count_not_passed_on", "forward", "--expectations", "known.toml", *SHORT, axis="--fsdp")
    assert (result["expectation"], len({each["call"] for each in result["findings"]}) > 1) == ("known", True)


def test_the_values_of_a_tuple_keep_their_names(shardparity):
    words = ("--tp", 2, "--parallelizer", "splits:bias_twice", "--checks", "forward")
    result = shardparity("check", BERT, *words, varied=True).result
    assert sum("return_dict=False" in call for call in result["calls"]) > 2
    assert [name for name in result["wrong"] if name.startswith("output")] == []


def test_a_model_that_ran_without_its_images_did_not_pass(shardparity):
    result = shardparity("check", "own_models:blind_to_images", "--checks", "forward").result
    assert (result["outcome"], "without image inputs" in result["message"]) == ("inconclusive", True)


def test_a_fault_of_the_harness_beside_the_reference_is_no_skip(shardparity):
    result = shardparity("check", "own_models:never_copied", "--checks", "forward").result
    assert (result["outcome"], result["expected"]) == ("error", False)


def test_an_encoder_decoder_model_goes_on_from_the_cache_of_each_call_that_has_one(verdict):
    calls = verdict("right", "forward", model="BartForConditionalGeneration", axis="--fsdp")["calls"]
    cached = [call for call in calls if ", a cache" in call and "on the cache" not in call and "again" not in call]
    assert len(cached) > 4
    assert all(f"one token on the cache of {call}" in calls for call in cached)


@pytest.mark.slow
@pytest.mark.parametrize("check", ["forward", "gradients", "generate", "training"])
def test_the_turns_make_every_call_between_them(check):
    with Session(Settings(checks=(check,))) as session:
        (case,) = session.select("GPT2LMHeadModel").cases
    reference = Reference(case)
    whole, *turns = [
        reference.runs(replace(case, turn=turn)).baselines[0].observation.calls for turn in (None, *range(TURNS))
    ]
    assert {call for turn in turns for call in turn} == whole.keys()


def test_batch_norm_blinds_neither_the_calls_in_eval_mode_nor_the_inputs_gradient():
    with Session(Settings(models=["ResNetForImageClassification"], profile="full", checks=("gradients",))) as session:
        case = session.select().cases[0]
    standards = Reference(case).runs(case).baselines[0].standards
    heads = [each for key, each in standards.items() if "eval mode" in key and "classifier.1.weight" in key]
    assert len(heads) > 2
    assert max(each.noise / each.size for each in heads) < 1e-3
    (of_the_pixels,) = (each for key, each in standards.items() if key.startswith("gradient of pixel_values"))
    assert of_the_pixels.noise / of_the_pixels.size < 2e-3
