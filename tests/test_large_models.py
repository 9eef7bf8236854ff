"""A model that is too large for the machine: --shrink, --layers, the memory estimate, and remote code."""

import dataclasses
import json
import shlex
import textwrap

import pytest
import torch
import transformers

from shardparity import Plan
from shardparity.cases.case import Case
from shardparity.cases.spec import Source
from shardparity.catalog.build import build, skeleton
from shardparity.catalog.classes import find_class
from shardparity.catalog.resolve import resolve
from shardparity.catalog.shrinking.growth import growth_for
from shardparity.config.settings import Settings
from shardparity.inputs.make import make_batch
from shardparity.parallelizers.builtin.full_size import first_layers_remarks
from shardparity.run.matrix import with_recipes
from shardparity.workers.memory import needed
from shardparity.workers.rehearsal import Rehearsal

GIANT = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "eos_token_id": [128001, 128008],
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


@pytest.fixture
def giant(folder):
    def write(base=GIANT, **changes):
        (folder / "giant").mkdir(exist_ok=True)
        (folder / "giant" / "config.json").write_text(json.dumps(base | changes))
        return "./giant"

    return write


def shrunk(location):
    return resolve(location, None, Settings(shrink=True)).specs[0]


def test_a_config_alone_is_enough(shardparity, giant):
    finished = shardparity("check", f"{giant()}/config.json", "--shrink", "--tp", 2, "--checks", "forward")
    assert (finished.status, finished.result["source"]) == (0, "shrunk")
    assert "with 405,853,388,800 parameters, the model divides under tp2" in finished.out
    assert shardparity(*shlex.split(finished.result["command"])[1:]).result["id"] == finished.result["id"]


def test_it_says_when_the_full_size_does_not_divide(shardparity, giant):
    finished = shardparity("check", giant(num_hidden_layers=2), "--shrink", "--tp", 3, "--checks", "forward")
    assert finished.outcomes == ["pass"]
    assert "does not divide under tp3: tp 3 does not divide the 128 heads" in finished.result["notes"][0]


def test_shrinking_keeps_the_configs_features_and_adds_none(giant):
    config = skeleton(shrunk(giant(tie_word_embeddings=True, mlp_bias=True))).config
    assert (config.tie_word_embeddings, config.mlp_bias, config.attention_bias) == (True, True, False)
    assert (config.num_attention_heads, config.num_key_value_heads) == (12, 4)
    rope = config.rope_parameters
    assert (rope["rope_type"], rope["original_max_position_embeddings"]) == ("llama3", 8)
    for heads, kept in ((128, 4), (1, 1)):
        assert skeleton(shrunk(giant(num_key_value_heads=heads))).config.num_key_value_heads == kept


def test_shrinking_keeps_windows_shared_experts_and_dense_layers(giant):
    full = transformers.Qwen2MoeConfig(use_sliding_window=True, max_window_layers=20, mlp_only_layers=[20, 21])
    model = build(shrunk(giant(full.to_dict()))).model
    assert (model.config.sliding_window, len(set(model.config.layer_types))) == (4, 2)
    assert [hasattr(layer.mlp, "shared_expert") for layer in model.layers] == [True, False, True, False]


def test_a_shrunk_model_has_a_layer_for_every_stage(giant):
    spec = shrunk(giant())
    assert build(spec, growth=growth_for(Plan(pp=6), spec)).model.config.num_hidden_layers == 6


def test_weights_that_cannot_fit_are_refused_unread(shardparity, folder, giant):
    location = giant()
    (folder / "giant" / "model.safetensors").write_text("not weights")
    finished = shardparity("check", location, "--checks", "forward,roundtrip")
    assert finished.status == 2
    assert all(words in finished.err for words in ("405,853,388,800 parameters", "--shrink", "--layers N"))


def test_first_layers_keep_their_weights_and_later_files_are_not_opened(shardparity, folder):
    whole = build(find_class("Gemma2ForCausalLM")).model
    whole.save_pretrained(folder / "model", max_shard_size="30KB")
    files = json.loads((folder / "model" / "model.safetensors.index.json").read_text())["weight_map"]
    later = set(files.values()) - {
        file for name, file in files.items() if ".layers.2." not in name and ".layers.3." not in name
    }
    assert later
    for file in later:
        (folder / "model" / file).unlink()

    cut = build(resolve("./model", None, Settings(layers=2)).specs[0]).model
    assert cut.config.layer_types == whole.config.layer_types[:2]
    torch.testing.assert_close(cut.model.layers.state_dict(), whole.model.layers[:2].state_dict(), atol=0, rtol=0)
    result = shardparity("check", "./model", "--layers", 2, "--checks", "forward").result
    assert (result["outcome"], result["variant"]) == ("pass", "layers=2")
    assert result["command"].startswith("shardparity check ./model ")
    assert "--layers 2" in result["command"]


@pytest.mark.parametrize(("split", "outcome"), [("rows", "pass"), ("bias_twice", "mismatch")])
def test_a_narrow_dtype_is_judged_against_float32_where_float64_does_not_fit(shardparity, save_tiny, split, outcome):
    spec = resolve(str(save_tiny("BertModel"))).specs[0]
    case = Case(spec, Plan(tp=2), "forward", {}, Settings(dtype="bfloat16", skip_calls=("varied",)))
    size = Rehearsal(case).size(case)
    between = (needed(case, size, torch.float32, 2) + needed(case, size, torch.float64, 2)) / 2 / 2**30
    words = ["check", spec.location, "--tp", 2, "--checks", "forward", "--memory", between]
    result = shardparity(*words, "--dtype", "bf16", "--parallelizer", f"splits:{split}").result
    assert result["outcome"] == outcome
    assert "judged against float32" in result["notes"][0]
    assert shardparity(*words, "--atol", 1).status == 2


def test_remote_code_runs_only_when_asked_for(shardparity, folder, giant):
    location, mark = (
        giant(
            model_type="mine",
            architectures=["Mine"],
            auto_map={"AutoConfig": "mine.MineConfig", "AutoModelForCausalLM": "mine.Mine"},
        ),
        folder / "ran",
    )
    code = f"""
        import transformers
        open({str(mark)!r}, "w").close()
        class MineConfig(transformers.LlamaConfig):
            model_type = "mine"
        class Mine(transformers.LlamaForCausalLM):
            config_class = MineConfig
    """
    (folder / "giant" / "mine.py").write_text(textwrap.dedent(code))
    words = ["check", location, "--shrink", "--checks", "forward"]
    assert "--trust-remote-code" in shardparity(*words).err
    assert not mark.exists()
    result = shardparity(*words, "--trust-remote-code").result
    assert (result["model"], result["outcome"]) == ("Mine", "pass")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bert", "--shrink"], "--shrink goes with a hub id or a folder"),
        (["./giant", "--shrink", "--layers", 2], "give one of them"),
        (["./giant", "--layers", 0], "--layers"),
        (["./giant"], "add --shrink"),
        (["./giant/config.json"], "add --shrink"),
    ],
)
def test_wrong_calls_are_refused(shardparity, giant, words, message):
    giant()
    finished = shardparity("check", *words, "--checks", "forward,roundtrip")
    assert finished.status == 2
    assert message in finished.err


@pytest.mark.parametrize(
    ("full", "small"),
    [
        (transformers.DeepseekV3Config(), {"n_group": 2, "topk_group": 1, "n_routed_experts": 8}),
        (transformers.OlmoConfig(clip_qkv=8.0), {"clip_qkv": 1.0}),
        (
            transformers.FalconConfig(
                num_attention_heads=232, hidden_size=14848, num_kv_heads=8, new_decoder_architecture=True
            ),
            {"num_kv_heads": 4},
        ),
    ],
    ids=lambda each: getattr(each, "model_type", ""),
)
def test_limits_and_groups_still_bind(giant, full, small):
    config = skeleton(shrunk(giant(full.to_dict()))).config
    assert {name: getattr(config, name) for name in small} == small


def test_dynamic_rotary_scaling_sets_in(giant):
    spec = shrunk(giant(rope_scaling={"rope_type": "dynamic", "factor": 2.0}))
    model = build(spec).model
    assert make_batch(model, spec).inputs["input_ids"].shape[1] > model.config.max_position_embeddings


def test_a_users_recipe_may_add_a_feature_to_a_shrunk_model(giant):
    (spec,) = with_recipes([shrunk(giant())], Settings(recipes={"llama": {"config": {"attention_bias": True}}}))
    assert skeleton(spec).config.attention_bias


def test_first_layers_say_which_kinds_they_lack(giant):
    spec = shrunk(giant(transformers.DeepseekV3Config(num_hidden_layers=6).to_dict()))
    (remark,) = first_layers_remarks(dataclasses.replace(spec, source=Source.FOLDER, layers=2))
    assert "have no DeepseekV3Experts" in remark
    assert remark.endswith("--layers 4 would")
