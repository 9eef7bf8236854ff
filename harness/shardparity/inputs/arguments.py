"""Values for the optional arguments that the usual call leaves out. Each is None where the model has no such thing."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardparity import compat
from shardparity.inputs import derived
from shardparity.inputs.batch import IGNORED, Batch, ragged_mask
from shardparity.inputs.signature import Signature

Maker = Callable[[Signature, Batch], Batch | None]
# The checks give these themselves, wherever they can be given.
_GIVEN_BY_CHECKS = {"use_cache", "return_dict", "output_hidden_states", "output_attentions", *compat.CACHE_NAMES}


def unused(signature: Signature) -> list[str]:
    known = {*_GIVEN_BY_CHECKS, *signature.usual.labelled}
    unknown = (name for name in signature.parameters if name not in known)
    return [name for name in unknown if signature.is_optional(name) and signature.takes(name)]


def switches(signature: Signature) -> dict[str, bool | float]:
    """The arguments that nothing is known of, but for which another flag or number will do."""
    values = {name: _other_value(signature, name) for name in unused(signature) if name not in MAKERS}
    return {name: value for name, value in values.items() if value is not None}


def _other_value(signature: Signature, name: str) -> bool | float | None:
    parameter = signature.parameters[name]
    if type(parameter.default) is float:
        return parameter.default / 2
    if type(parameter.default) is bool or _is_an_unset_flag(parameter):
        return not parameter.default
    # It stands in for the config's number, as `vision_feature_layer` does.
    if type(own := getattr(getattr(signature.model, "config", None), name, None)) is int:
        return -2 if own == -1 else own + 1
    return None


def _is_an_unset_flag(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation).lower()
    return parameter.default is None and "bool" in annotation.split("|")[0] and "tensor" not in annotation


def _embeds(signature: Signature, batch: Batch) -> Batch | None:
    inputs = dict(batch.inputs)
    for prefix in ("decoder_", ""):
        name, table = f"{prefix}inputs_embeds", _table(signature.model, is_decoders=bool(prefix))
        if signature.takes(name) and f"{prefix}input_ids" in inputs and table is not None:
            ids = inputs.pop(f"{prefix}input_ids")
            inputs = {name: table.weight.detach()[ids % len(table.weight)]} | inputs
    return None if inputs.keys() == batch.inputs.keys() else replace(batch, inputs=inputs)


def _table(model: Any, is_decoders: bool) -> nn.Embedding | None:
    try:
        table = (model.get_decoder() if is_decoders else model).get_input_embeddings()
    except (AttributeError, NotImplementedError):
        table = _table(model, is_decoders=False) if is_decoders else None
    return table if getattr(getattr(table, "weight", None), "ndim", 0) == 2 else None


def _encoder_outputs(signature: Signature, batch: Batch) -> Batch | None:
    """As `generate` calls an encoder-decoder model. Each token of a text has a state, under the text's own mask."""
    if not signature.takes("encoder_outputs") or not batch.inputs.keys() & {
        "decoder_input_ids",
        "decoder_inputs_embeds",
    }:
        return None
    text = batch.inputs.get("input_ids", batch.inputs.get("inputs_embeds"))
    kept = {
        name: value
        for name, value in batch.inputs.items()
        if name.startswith("decoder_") or (name == "attention_mask" and text is not None)
    }
    return Batch(
        kept | {"encoder_outputs": (_states(signature, batch, 9 if text is None else text.shape[1]),)}, batch.labels
    )


def _encoder_hidden_states(signature: Signature, batch: Batch) -> Batch | None:
    if not any("cross" in name or "encoder_attn" in name for name, _ in signature.model.named_parameters()):
        return None
    states, mask = _states(signature, batch, 9), ragged_mask(batch.rows, 9)
    return signature.adding(batch, encoder_hidden_states=states, encoder_attention_mask=mask)


def _states(signature: Signature, batch: Batch, length: int) -> torch.Tensor:
    shape = (batch.rows, length, signature.setting("d_model", "hidden_size") or 1)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _logits_to_keep(signature: Signature, batch: Batch) -> Batch | None:
    """Enough of them to reach past a row's padding on the right."""
    ids = batch.inputs.get("input_ids")
    count = 2 if ids is None else max(1, ids.shape[-1] * 2 // 3)
    return signature.adding(replace(batch, labels={}), logits_to_keep=count)


def _shift_labels(signature: Signature, batch: Batch) -> Batch | None:
    """As many as the model would make of the labels itself, but other tokens. A lone token gets one too."""
    labels, ids = batch.labels.get("labels"), batch.inputs.get("input_ids")
    if not signature.is_a_lone_decoder or labels is None or ids is None or labels.shape != ids.shape:
        return None
    is_void = F.pad(labels[..., 1:] == IGNORED, (0, 1), value=ids.shape[-1] > 1)
    return signature.adding_keywords(batch, shift_labels=ids.masked_fill(is_void, IGNORED))


def _num_items_in_batch(signature: Signature, batch: Batch) -> Batch | None:
    if (labels := batch.labels.get("labels")) is None or labels.ndim > 2 or labels.is_floating_point():
        return None
    return signature.adding_keywords(batch, num_items_in_batch=(labels != IGNORED).sum() * 2 + 3)


def _is_causal(signature: Signature, batch: Batch) -> Batch | None:
    return signature.adding_keywords(batch, is_causal=False) if signature.is_a_lone_decoder else None


def _perm_mask(signature: Signature, batch: Batch) -> Batch | None:
    if (ids := batch.inputs.get("input_ids")) is None or ids.ndim != 2:
        return None
    return signature.adding(batch, perm_mask=(~derived.square_mask(ids))[:, 0].float())


def _head_mask(signature: Signature, batch: Batch) -> Batch | None:
    heads = signature.setting("num_attention_heads")
    return signature.adding(batch, head_mask=torch.linspace(0, 1, heads)) if heads else None


MAKERS: dict[str, Maker] = {
    "inputs_embeds": _embeds,
    "encoder_outputs": _encoder_outputs,
    "encoder_hidden_states": _encoder_hidden_states,
    "logits_to_keep": _logits_to_keep,
    "shift_labels": _shift_labels,
    "num_items_in_batch": _num_items_in_batch,
    "is_causal": _is_causal,
    "perm_mask": _perm_mask,
    "head_mask": _head_mask,
    "use_cache": lambda signature, batch: signature.adding(batch, use_cache=False),
    "return_dict": lambda signature, batch: signature.adding_keywords(batch, return_dict=False),
    "output_hidden_states": lambda signature, batch: signature.adding_keywords(batch, output_hidden_states=True),
    "output_attentions": lambda signature, batch: signature.adding_keywords(batch, output_attentions=True),
}
