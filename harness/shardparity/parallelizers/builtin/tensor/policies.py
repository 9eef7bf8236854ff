"""The built-in policies. Each is for every transformers module that it fits, and the first that fits wins."""

from dataclasses import replace
from typing import Any

from shardparity.parallelizers.builtin.tensor.policy import Policy

INNER = ("q_norm", "k_norm", "v_norm", "q_layernorm", "k_layernorm", "act", "act_fn", "activation", "activation_fn")
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "num_key_value_heads")

ATTENTION_WHOLE_IF = {
    "fsmn": "a convolution reads all its values",
    "config.kv_sharing_modes": "it shares keys and values with layers that stay whole",
}
MLP_WHOLE_IF = {"activation_sparsity": "it keeps the largest of all its features"}

_NORM = "it normalizes over all features"
_BLOOM_SLICES = {"slow_but_exact": "the model slices its weights itself"}
_QUANTIZED = "its quantization scales are taken over whole tensors"


def _attention(name: str, column: str, row: str, **more: Any) -> Policy:
    return Policy(name=f"{name}-attention", column=tuple(column.split()), row=(row,), inner=INNER, **more)


def _mlp(name: str, column: str, row: str, **more: Any) -> Policy:
    return Policy(
        name=f"{name}-mlp",
        column=tuple(column.split()),
        row=(row,),
        inner=INNER,
        is_one_width="fused" not in more,
        **more,
    )


def _under(prefix: str, names: str) -> str:
    return " ".join(f"{prefix}.{name}" for name in names.split())


def _bert(name: str, column: str, inner: str = "self", **more: Any) -> Policy:
    """The projections in one child, and the output with its norm in another."""
    declared = {
        "heads": f"{inner}.num_attention_heads",
        "divide": (f"{inner}.all_head_size", f"{inner}.head_size"),
        "outer": {"output.LayerNorm": _NORM},
    }
    return _attention(name, _under(inner, column), more.pop("row", "output.dense"), **declared | more)


_BERT_QKV = "query key value"
_WINDOWED_QKV = f"{_BERT_QKV} query_global key_global value_global"
_RANDOM_BLOCKS = ("self._bigbird_block_rand_mask", "self._bigbird_block_rand_mask_with_head")
_PROJ_QKV = "q_proj k_proj v_proj"
_GROUPED: dict[str, Any] = {"head_size": "head_dim", "key_value": ("k_proj", "v_proj"), "divide": HEAD_COUNTS}
_WINDOWED: dict[str, Any] = {"divide": (), "reshapes_to_input": True, "attention_axes": (2, 1)}
_REFORMER: dict[str, Any] = {"outer": {"layer_norm": _NORM}, "is_reseeded": True}
_PROPHETNET = _attention(
    "prophetnet",
    "query_proj key_proj value_proj",
    "out_proj",
    heads="num_attn_heads",
    arguments={"attention_mask": 1},
    reshapes_to_input=True,
)

_ATTENTION = (
    _bert(
        "convbert",
        f"{_BERT_QKV} key_conv_attn_layer.pointwise conv_out_layer",
        row_then_cut="self.conv_kernel_layer",
        weights="self.key_conv_attn_layer.bias",
        fused={"output.dense": 2},
        outer={"output.LayerNorm": _NORM, "self.key_conv_attn_layer.depthwise": "every head reads all its channels"},
    ),
    _bert("longformer", _WINDOWED_QKV, heads="self.num_heads", **_WINDOWED),
    _bert(
        "led", _WINDOWED_QKV, "longformer_self_attn", row="output", heads="longformer_self_attn.num_heads", **_WINDOWED
    ),
    _bert(
        "bert",
        f"{_BERT_QKV} w2e_query? e2w_query? e2e_query?",
        drawing=_RANDOM_BLOCKS,
        common="bbox_pos_emb",
        whole_if={"quant_mode": _QUANTIZED, "self.hash_code_len": "it returns its features as its attention weights"},
    ),
    _bert("lxmert-cross", _BERT_QKV, "att"),
    _bert("bigbird-pegasus", _BERT_QKV, row="output", drawing=_RANDOM_BLOCKS),
    _bert(
        "deberta",
        "in_proj pos_proj? pos_q_proj?",
        weights=("self.q_bias", "self.v_bias"),
        whole_if={"self.talking_head": "its heads are mixed with each other"},
    ),
    _bert("deberta-v2", "query_proj key_proj value_proj pos_key_proj? pos_query_proj?"),
    _bert("reformer-local", _BERT_QKV, "self_attention", **_REFORMER),
    _bert("reformer-lsh", "query_key value", "self_attention", **_REFORMER, draws_by_head=True),
    _attention(
        "albert", _BERT_QKV, "dense", heads="num_attention_heads", divide="all_head_size", outer={"LayerNorm": _NORM}
    ),
    _attention(
        "speecht5",
        _PROJ_QKV,
        "out_proj",
        classes="SpeechT5*",
        **_GROUPED,
        reshapes_to_input=True,
        common="position_bias",
    ),
    _attention(
        "bart",
        _PROJ_QKV,
        "out_proj",
        **_GROUPED,
        reshapes_to_input=True,
        whole_if={"autocorrelation_factor": "it averages over its heads"},
    ),
    _attention(
        "loftr",
        _PROJ_QKV,
        "o_proj",
        classes="EfficientLoFTR*",
        whole_if={"head_dim": "its rotary embedding spans all heads"},
    ),
    _attention(
        "moonshine", _PROJ_QKV, "o_proj", classes="Moonshine*", **_GROUPED | {"divide": "config.num_key_value_heads"}
    ),
    _attention(
        "llama",
        _PROJ_QKV,
        "o_proj",
        weights="sinks?",
        whole_if=ATTENTION_WHOLE_IF,
        **_GROUPED,
    ),
    _attention("ctrl", "Wq Wk Wv", "dense", heads="num_heads", divide="d_model_size"),
    _attention("distilbert", "q_lin k_lin v_lin", "out_lin", heads="n_heads", divide="dim"),
    _attention(
        "gpt2-cross",
        "q_attn c_attn",
        "c_proj",
        classes="*GPT2*",
        fused={"c_attn": 2},
        heads="num_heads",
        divide="split_size",
    ),
    _attention(
        "gpt2", "c_attn", "c_proj", classes="*GPT2*", fused={"c_attn": 3}, heads="num_heads", divide="split_size"
    ),
    _attention("openai-gpt", "c_attn", "c_proj", fused={"c_attn": 3}, heads="n_head", divide="split_size"),
    _attention(
        "long-t5",
        "q k v relative_attention_bias?",
        "o",
        classes=("LongT5Local*", "LongT5Transient*"),
        heads="n_heads",
        divide="inner_dim",
        arguments={"position_bias": 2},
        attention_axes=(2,),
    ),
    _attention(
        "t5",
        "q k v relative_attention_bias?",
        "o",
        heads="n_heads",
        divide="inner_dim",
        arguments={"position_bias": 1},
    ),
    _attention(
        "mpnet", "q k v", "o", heads="num_attention_heads", divide="all_head_size", arguments={"position_bias": 1}
    ),
    _attention(
        "bloom",
        "query_key_value",
        "dense",
        classes="Bloom*",
        heads="num_heads",
        arguments={"alibi": 0},
        whole_if=_BLOOM_SLICES,
    ),
    _attention("mpt", "Wqkv", "out_proj", fused={"Wqkv": 3}, heads="n_heads", arguments={"position_bias": 0}),
    replace(
        _PROPHETNET,
        name="prophetnet-ngram-attention",
        gathered=("relative_pos_embeddings",),
        arguments={"attention_mask": 1, "extended_predict_attention_mask": 1},
        mixing={"get_main_relative_pos_embeddings": 1, "get_predict_relative_pos_embeddings": 2},
        attention_axes=(1, 2),
    ),
    _PROPHETNET,
    _attention(
        "funnel",
        "q_head k_head v_head",
        "post_proj",
        weights=("r_w_bias", "r_r_bias", "r_s_bias", "r_kernel", "seg_embed"),
        axes={"r_kernel": 1, "seg_embed": 1},
        heads="config.n_head",
        outer={"layer_norm": _NORM},
    ),
    _attention(
        "xlnet",
        "q k v r",
        "o",
        weights=("r_w_bias", "r_r_bias", "r_s_bias", "seg_embed"),
        axes=dict.fromkeys(("q", "k", "v", "r", "o", "seg_embed"), 1),
        heads="n_head",
        attention_axes=(3,),
        # Their second axis is the keys, which may be as many as the heads.
        common=("attn_mask_h", "attn_mask_g"),
        outer={"layer_norm": _NORM},
    ),
)

_MLP = (
    _mlp(
        "grouped",
        "intermediate.dense",
        "output.dense",
        axes={"intermediate.dense": 2, "output.dense": 1},
        fused={"intermediate.dense.bias": "intermediate.dense.num_groups"},
        divide=("intermediate.dense.output_size", "output.dense.group_in_dim"),
    ),
    _mlp("bert", "intermediate.dense", "output.dense", whole_if={"quant_mode": _QUANTIZED}),
    _mlp("lxmert-language", "lang_inter.dense", "lang_output.dense"),
    _mlp("lxmert-vision", "visn_inter.dense", "visn_output.dense"),
    _mlp("albert", "ffn", "ffn_output"),
    _mlp("bart", "fc1", "fc2", whole_if={"part_features": "experts read its features beside its second layer"}),
    _mlp("llama", "gate_proj? up_proj", "down_proj", whole_if=MLP_WHOLE_IF),
    _mlp("gpt2", "c_fc", "c_proj"),
    _mlp("t5", "wi", "wo"),
    _mlp("t5-gated", "wi_0 wi_1", "wo"),
    _mlp("distilbert", "lin1", "lin2"),
    _mlp("funnel", "linear_1", "linear_2", classes="Funnel*"),
    _mlp("xlnet", "layer_1", "layer_2"),
    _mlp("wav2vec2", "intermediate_dense", "output_dense"),
    _mlp("prophetnet", "intermediate", "output"),
    _mlp("reformer", "dense.dense", "output.dense", is_reseeded=True),
    _mlp("ctrl", "ffn.0", "ffn.2"),
    _mlp("bloom", "dense_h_to_4h", "dense_4h_to_h", classes="Bloom*", whole_if=_BLOOM_SLICES),
    _mlp("convnext", "pwconv1", "pwconv2", gathered="dwconv"),
    Policy(
        name="llama4-experts",
        classes=("Llama4*",),
        weights=("gate_up_proj", "down_proj"),
        axes={"gate_up_proj": 2, "down_proj": 1},
        fused={"gate_up_proj": 2},
        summed=True,
    ),
    Policy(
        name="experts",
        is_one_width=True,
        weights=("gate_up_proj", "down_proj"),
        axes={"gate_up_proj": 1, "down_proj": 2},
        fused={"gate_up_proj": 2},
        summed=True,
        whole_if={"is_transposed": "its experts are stored in another layout"},
    ),
    Policy(
        name="unfused-experts",
        classes=("*Experts",),
        weights=("gate_proj?", "up_proj", "down_proj"),
        axes={"gate_proj": 1, "up_proj": 1, "down_proj": 2},
        summed=True,
        whole_if={"is_transposed": "its experts are stored in another layout"},
    ),
)

# A norm follows each of these, so there is no row layer to pair it with.
_SINGLE = (
    Policy(name="bottleneck", classes=("BottleneckLayer", "OutputBottleneck"), gathered=("dense",)),
    Policy(name="convnext-downsampling", classes=("ConvNextStage",), gathered=("downsampling_layer.1",)),
    Policy(name="resnet-convolution", classes=("ResNetConvLayer", "ResNetShortCut"), gathered=("convolution",)),
)

BUILT_IN = (*_ATTENTION, *_MLP, *_SINGLE)
