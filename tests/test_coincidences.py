"""Nothing in a tested model is equal or neutral by chance, where that would let a wrong split pass."""

import copy

import pytest
import torch
import transformers
from torch import nn

from shardparity import Plan
from shardparity.catalog.attention import with_eager_attention
from shardparity.catalog.build import build, skeleton
from shardparity.catalog.classes import find_class
from shardparity.catalog.resolve import resolve
from shardparity.catalog.shrinking.growth import growth_for
from shardparity.catalog.shrinking.rules import rules
from shardparity.catalog.tiny import tiny_config
from shardparity.catalog.weights import neutral_weights, randomize
from shardparity.compare.precision import cast
from shardparity.config.settings import Settings
from shardparity.inputs.make import make_batch


def config_of(name, **plan):
    return tiny_config(find_class(name), getattr(transformers, name).config_class, growth_for(Plan(**plan)))


def differ(config, *names):
    return len({getattr(config, name) for name in names}) == len(names)


@pytest.fixture
def shrunk(tmp_path):
    def shrink(config):
        config.save_pretrained(tmp_path)
        spec = resolve(str(tmp_path), None, Settings(shrink=True)).specs[0]
        model = build(spec).model
        make_batch(model, spec)
        return model.config

    return shrink


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "Mistral", "Gemma", "Phi3", "Mixtral"])
def test_grouped_heads_share_no_size(family):
    model = skeleton(find_class(f"{family}ForCausalLM"))
    hidden, queries = model.model.layers[0].self_attn.o_proj.weight.shape
    heads, shared = model.config.num_attention_heads, model.config.num_key_value_heads
    assert queries % hidden
    assert len({heads, shared, heads // shared, shared // 2, queries // heads, 1}) == 6


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("BartModel", ["encoder_attention_heads", "decoder_attention_heads"]),
        ("BartModel", ["d_model", "encoder_ffn_dim", "decoder_ffn_dim"]),
        ("FSMTModel", ["src_vocab_size", "tgt_vocab_size"]),
        ("Qwen2MoeModel", ["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"]),
        ("MixtralModel", ["num_local_experts", "num_experts_per_tok", "num_attention_heads", "num_key_value_heads"]),
        ("DeepseekV3Model", ["v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "kv_lora_rank"]),
        ("GPT2Model", ["resid_pdrop", "embd_pdrop", "attn_pdrop"]),
    ],
)
@pytest.mark.parametrize("tp", [2, 3])
def test_sizes_that_may_differ_do(name, sizes, tp):
    assert differ(config_of(name, tp=tp), *sizes)


def test_heads_and_towers_are_not_as_wide_as_the_text():
    t5, clip = config_of("T5Model"), config_of("CLIPModel")
    assert t5.num_heads * t5.d_kv != t5.d_model
    assert len({clip.text_config.hidden_size, clip.vision_config.hidden_size, clip.projection_dim}) == 3


def test_dropout_is_mild_and_is_not_switched_on():
    assert config_of("FSMTModel").attention_dropout == 0
    assert 0 < config_of("LukeModel").hidden_dropout_prob <= 0.3


def test_position_limits_of_text_leave_room_for_long_calls():
    assert config_of("LlamaModel").max_position_embeddings == 1152
    assert config_of("BertModel").max_position_embeddings == 512
    assert config_of("GPT2Model").n_positions == 1024
    whisper = config_of("WhisperModel")
    assert (whisper.max_target_positions, whisper.max_source_positions) == (448, 18)


def test_the_exceptions_name_real_rules_and_types():
    assert rules()["equal"].keys() <= {*rules()["apart"], "head_size", "group_size", "tower_width"}
    named = {name for names in (*rules()["equal"].values(), rules()["heads"]["undeclared"]) for name in names}
    assert named <= set(transformers.CONFIG_MAPPING.keys())


@pytest.mark.parametrize("kind", [transformers.Qwen3Config, transformers.Qwen2Config])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_shrinking_keeps_the_heads_as_wide_as_the_model_or_not(shrunk, kind, head_dim):
    small = shrunk(kind(hidden_size=1024, num_attention_heads=16, num_key_value_heads=8, head_dim=head_dim))
    assert (small.num_attention_heads * small.head_dim == small.hidden_size) == (head_dim == 64)
    assert differ(small, "num_attention_heads", "num_key_value_heads", "head_dim")


def test_shrinking_keeps_unequal_sizes_unequal_and_equal_ones_equal(shrunk):
    small = shrunk(transformers.BartConfig(decoder_ffn_dim=2048, dropout=0.5, attention_dropout=0.4))
    assert differ(small, "encoder_ffn_dim", "decoder_ffn_dim")
    assert differ(small, "dropout", "attention_dropout")
    assert small.dropout <= 0.3
    assert small.encoder_attention_heads == small.decoder_attention_heads


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "DeepseekV3ForCausalLM", "Gemma3ForCausalLM", "ResNetModel"])
def test_buffers_are_as_a_plain_load_gives_them(tmp_path, name, dtype):
    model = build(find_class(name)).model
    model.save_pretrained(tmp_path)
    loaded = dict(type(model).from_pretrained(tmp_path, dtype=dtype).named_buffers())
    cast(nn.Sequential(model), dtype)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    for each in (model, cast(copy.deepcopy(model), dtype)):
        torch.testing.assert_close(dict(each.named_buffers()), loaded, atol=0, rtol=0)
    wide = cast(model, torch.float64)
    assert {each.dtype for each in wide.buffers() if each.is_floating_point()} == {torch.float64}


def test_statistics_are_narrowed_with_their_weights():
    spec = find_class("GraniteSpeech5Encoder")
    assert not make_batch(cast(build(spec).model, torch.bfloat16), spec).notes


def test_a_subclass_with_its_own_constructor_keeps_its_rotary_frequencies():
    class Own(transformers.LlamaModel):
        def __init__(self, config, scale):
            super().__init__(config)
            self.register_buffer("scale", torch.tensor(scale))

    model = cast(Own(config_of("LlamaModel"), 2.0), torch.bfloat16)
    assert (model.rotary_emb.inv_freq.dtype, model.scale.dtype) == (torch.float32, torch.bfloat16)


def test_a_fresh_adapter_and_its_frozen_base_are_redrawn():
    base = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)).requires_grad_(False)
    model = nn.ModuleDict({"base": base, "down": nn.Linear(8, 2, bias=False), "up": nn.Linear(2, 8, bias=False)})
    nn.init.zeros_(model["up"].weight)
    before = copy.deepcopy(model.state_dict())
    neutral = neutral_weights(model)
    assert neutral == ["base.0.weight", "base.0.bias", "up.weight"]
    randomize(model, 0, only=neutral)
    assert [name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])] == neutral
    assert not any(weight.requires_grad for weight in base.parameters())


@pytest.mark.parametrize("name", ["T5Model", "MT5Model"])
def test_attention_that_is_not_scaled_is_not_all_on_one_token(name):
    """Such a model is chaotic in bfloat16, where `training` can then show nothing."""
    spec = find_class(name)
    model = with_eager_attention(build(spec).model)
    weights = model(**make_batch(model, spec).inputs, output_attentions=True).encoder_attentions
    assert torch.stack([each.amax(-1).mean() for each in weights]).max() < 0.6
