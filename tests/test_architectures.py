"""Model types outside the core families: their tiny configs, their inputs, recipes, and `list`."""

import json

import pytest
import torch
from transformers import CONFIG_MAPPING

from shardparity.catalog import classes
from shardparity.catalog.build import build, full_size_skeleton, skeleton
from shardparity.catalog.recipes import recipe_for, shipped_recipes
from shardparity.catalog.tiny import with_experts
from shardparity.inputs.make import make_batch
from shardparity.parallelizers.builtin.full_size import lost_kinds
from shardparity.subjects.objective import objective


def leading(model_type):
    return classes.specs_by_type()[model_type][0]


def test_every_auto_mapping_is_enumerated():
    assert len(classes.specs_by_type()) == 689
    tasks = {spec.class_name: spec.task for spec in classes.specs_by_type()["detr"]}
    assert tasks["DetrForObjectDetection"] == "object-detection"
    assert leading("llava").task == "image-text-to-text"


def test_every_shipped_recipe_is_valid():
    assert {"moonshine_streaming", "glm_image"} <= shipped_recipes().keys()
    assert all(recipe_for(name).model_fields_set for name in shipped_recipes())


@pytest.mark.parametrize("model_type", ["qwen3_next", "deepseek_v3", "nemotron_h", "llama4_text", "qwen2_5_vl", "swin"])
def test_shrinking_keeps_every_kind_of_module(model_type):
    assert lost_kinds(full_size_skeleton(leading(model_type)), skeleton(leading(model_type))) == []


def test_a_kind_of_module_that_shrinking_lost_is_named():
    tiny = skeleton(leading("mixtral"))
    for layer in tiny.model.layers:
        del layer.mlp
    assert "MixtralSparseMoeBlock" in " ".join(lost_kinds(full_size_skeleton(leading("mixtral")), tiny))


def test_a_sub_config_keeps_what_its_parent_set():
    assert not CONFIG_MAPPING["depth_anything"]().backbone_config.reshape_hidden_states
    backbone = skeleton(leading("depth_anything")).config.backbone_config
    assert (backbone.reshape_hidden_states, backbone.hidden_size, backbone.out_indices) == (False, 48, [1, 2, 3, 4])


def test_the_types_with_experts_are_found():
    specs = [leading(name) for name in ("llama", "mixtral", "qwen3_vl_moe")]
    assert with_experts(specs) == specs[1:]


@pytest.mark.parametrize(
    ("model_type", "argument"),
    [
        ("llava", "pixel_values"),
        ("llava_next", "pixel_values"),
        ("gemma3", "pixel_values"),
        ("qwen3_vl", "pixel_values"),
        ("molmo3", "pixel_values"),
        ("audioflamingo3", "input_features"),
        ("timesformer", "pixel_values"),
        ("segformer", "pixel_values"),
        ("patchtst", "past_values"),
        ("layoutlmv3", "pixel_values"),
    ],
)
def test_each_modality_reaches_the_loss(model_type, argument):
    model = build(leading(model_type)).model
    batch = make_batch(model, leading(model_type))
    given = batch.inputs[argument].requires_grad_()
    objective(model(**batch.labelled), batch.inputs).backward()
    assert given.grad.any()
    assert not batch.notes


def test_patches_go_with_their_rows():
    spec = leading("qwen2_vl")
    model = build(spec).model
    batch = make_batch(model, spec)
    with torch.no_grad():
        whole = model(**batch.inputs).logits
        torch.testing.assert_close(model(**batch.dealt(1, 2).inputs).logits, whole[1::2], atol=1e-4, rtol=0)
        torch.testing.assert_close(model(**batch.rolled(1).inputs).logits, whole.roll(1, 0), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("Qwen2VLForConditionalGeneration", ["--fsdp", 2, "--checks", "forward"]),
        # Its layers draw random numbers in eval mode.
        ("InformerModel", ["--checks", "forward"]),
        # It stacks its pictures and their prompts along the rows.
        ("SegGptModel", ["--checks", "forward"]),
        # It calls some heads in training alone.
        ("RfDetrForObjectDetection", ["--checks", "gradients"]),
    ],
)
def test_other_architectures_pass(shardparity, model, words):
    assert shardparity("check", model, *words).outcomes == ["pass"]


def test_a_usual_call_that_the_model_cannot_make_is_left_out_where_no_call_is_varied(shardparity):
    result = shardparity("check", "DacModel", "--checks", "forward", "--skip-calls", "varied").result
    assert (result["outcome"], bool(result["calls_left_out"])) == ("pass", True)


def test_a_replica_with_fewer_pictures_has_fewer_outputs(shardparity):
    words = ("--fsdp", 2, "--checks", "roundtrip")
    assert shardparity("check", "Exaone4_5_ForConditionalGeneration", *words).outcomes == ["pass"]


def test_a_router_loss_does_not_cost_the_cached_step(shardparity):
    finished = shardparity("check", "MixtralForCausalLM", "--checks", "forward,generate")
    assert finished.outcomes == ["pass", "pass"]
    forward, generate = (result["calls"] for result in finished.results)
    assert any(call.startswith("one token on the cache") for call in forward)
    assert "greedy search, sdpa" in generate


def test_a_plan_that_the_full_profile_chose_does_not_end_the_run_of_a_model_too_small_for_it(shardparity, folder):
    (folder / "shardparity.toml").write_text("[recipes.llama]\nconfig = { num_hidden_layers = 2 }\n")
    words = ["run", "--profile", "full", "--models", "LlamaModel", "--checks", "forward"]
    skipped = [(each["plan"], each["outcome"]) for each in shardparity(*words).results if each["outcome"] != "pass"]
    assert ({"pp": 4}, "unsupported") in skipped
    assert shardparity(*words, "--pp", 4).status == 2


def test_a_users_recipe_changes_the_tiny_model(shardparity, folder):
    (folder / "shardparity.toml").write_text("[recipes.llama]\nconfig = { num_hidden_layers = 1 }\n")
    assert "2 stages are more than the model's 1 layers" in shardparity("check", "LlamaModel").err
    result = shardparity("check", "LlamaModel", "--tp", 2, "--checks", "forward").result
    assert (result["outcome"], result["variant"]) == ("pass", "own-recipe")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("[recipes.llama]\nconfg = {}", "did you mean 'config'"),
        ("[recipes.lama]\nlength = 9", "did you mean 'llama'"),
        ("[recipes.llama]\ninputs.x = { shape = ['hiden_size'] }", "'hiden_size'"),
        ("[recipes.llama]\nconfig = { hiden_size = 8 }", "did you mean 'hidden_size'"),
        ("[recipes.llama]\ngrows = ['sizes']", "grows names 'sizes'"),
    ],
)
def test_a_wrong_recipe_is_refused(shardparity, folder, recipe, message):
    (folder / "shardparity.toml").write_text(recipe)
    finished = shardparity("check", "LlamaModel", "--checks", "forward,roundtrip")
    assert finished.status == 2
    assert message in finished.err


def test_list_gives_splits_or_a_reason(shardparity):
    mixtral, dinat = json.loads(shardparity("list", "mixtral", "dinat", "--json").out)
    assert (mixtral["covered"], mixtral["recipe"], mixtral["splits"]) == (True, False, ["pp", "dp", "fsdp", "ep", "tp"])
    assert not dinat["covered"]
    assert dinat["reason"].endswith("needs an optional package: natten")


@pytest.mark.slow
def test_list_takes_filters(shardparity):
    def listed(*words):
        return [each["model_type"] for each in json.loads(shardparity("list", "--json", *words).out)]

    assert listed("--task", "time-series-prediction") == ["timesfm", "timesfm2_5"]
    assert listed("--match", "OLMO", "--task", "causal-lm", "--only", "ep") == ["flex_olmo", "olmoe"]
    assert "did you mean 'uncovered'" in shardparity("list", "--only", "uncoverd").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "axis", "check"),
    [
        ("T5Gemma2ForConditionalGeneration", "--tp", "gradients"),
        ("RfDetrForObjectDetection", "--fsdp", "forward"),
        ("SpeechT5ForSpeechToText", "--tp", "gradients"),
        ("SwitchTransformersForConditionalGeneration", "--fsdp", "gradients"),
        ("SqueezeBertForMaskedLM", "--fsdp", "forward"),
    ],
    ids=[
        "an embedding that treats one id apart",
        "an output that is a view of a weight",
        "a bias that all heads read",
        "an expert that one replica does not use",
        "a layer that is called past its hooks",
    ],
)
def test_what_the_built_in_splits_must_allow_for(shardparity, model, axis, check):
    assert shardparity("check", model, axis, 2, "--checks", check).outcomes == ["pass"]


def test_a_type_that_is_not_covered_says_why_in_words(shardparity):
    result = shardparity("check", "TvpModel", "--checks", "forward").result
    assert result["outcome"] == "unavailable"
    assert result["message"].startswith("its visual prompt is larger than a tiny image; the unsplit model")


def test_a_tiny_decoder_of_masked_patches_gives_the_whole_image_back(shardparity):
    assert shardparity("check", "ViTForMaskedImageModeling", "--pp", 2, "--checks", "forward").outcomes == ["pass"]
