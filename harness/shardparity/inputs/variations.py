"""The ways in which one call can differ from another, by the names that the tables of calls use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from shardparity import compat
from shardparity.cases.spec import Task
from shardparity.catalog.determinism import batch_norms, routers
from shardparity.inputs import arguments, derived, reshaping
from shardparity.inputs.batch import IGNORED, Batch
from shardparity.inputs.signature import Signature, is_float
from shardparity.inputs.sizes import MANY_ROWS, Sizes

FARTHEST_POSITION = 8200
DIFFERENTIABLE = {"inputs_embeds", "decoder_inputs_embeds", "pixel_values", "input_features", "encoder_hidden_states"}
"""The arguments that users train a prompt or another model through."""
_MASKS = ("attention_mask", "decoder_attention_mask", "pixel_mask", "mask")


@dataclass(frozen=True)
class Variation:
    kind: str
    """By which it can be skipped."""
    words: str
    """Empty for the sizes that it comes to."""
    apply: Callable[[Batch], Batch | None]
    """None where the model has no such thing."""


def rows(sizes: Sizes, wanted: int, replicas: int) -> Variation:
    """That many for each of `replicas`."""
    count = sizes.rows(wanted)
    kind = "one-row" if count == 1 else "few-rows" if count < MANY_ROWS else "many-rows"
    return Variation(
        kind, "one row" if count == 1 else f"{count} rows", lambda batch: batch.rows_at(range(count * replicas))
    )


def length(sizes: Sizes, wanted: int, rows: int, is_even: bool) -> Variation:
    count = sizes.length(wanted)
    kind = "one-token" if count == 1 else "short" if count < 100 else "long"
    return Variation(kind, sizes.words(count, rows), partial(sizes.with_length, count=count, is_even=is_even))


def named(signature: Signature, name: str) -> list[Variation]:
    if name == "switches":
        values: dict[str, Any] = arguments.switches(signature)
        return [Variation(key, f"{key}={to}", partial(signature.adding, **{key: to})) for key, to in values.items()]
    if name in arguments.MAKERS:
        return [Variation(name, _VALUES.get(name, name), partial(arguments.MAKERS[name], signature))]
    words, make = _VARIATIONS[name]
    words = words.format(
        farthest=signature.position_limit or FARTHEST_POSITION, some="a replica" if signature.replicas > 1 else "rows"
    )
    return [Variation(name, words, partial(make, signature))]


def _masks(signature: Signature, batch: Batch) -> list[str]:
    return [name for name in _MASKS if name in batch.inputs and signature.is_optional(name)]


def _without(batch: Batch, names: list[str]) -> Batch | None:
    inputs = {name: value for name, value in batch.inputs.items() if name not in names}
    return replace(batch, inputs=inputs, flat=batch.flat.difference(names)) if names and inputs else None


def _padded(side: str, signature: Signature, batch: Batch) -> Batch | None:
    patch = signature.setting("patch_size", of="image")
    if not (reshaping.has_pictures(batch) and type(patch) is int and side == "right"):
        return reshaping.padded(batch, signature.tokens, side)
    height, width = batch.inputs["pixel_values"].shape[-2:]
    # Some of a picture's patches are masked. They follow one token for the class, or two.
    leading = sum(name.endswith(("cls_token", "distillation_token")) for name, _ in signature.model.named_parameters())
    mask = reshaping.uneven_mask(batch.rows, leading + (height // patch) * (width // patch))
    return signature.adding(batch, attention_mask=mask)


def _bool_mask(signature: Signature, batch: Batch) -> Batch | None:
    return signature.adding(batch, **{name: batch.inputs[name].bool() for name in _masks(signature, batch)})


def _square_mask(signature: Signature, batch: Batch) -> Batch | None:
    ids = batch.inputs.get("input_ids")
    is_fused = compat.attention_implementation(signature.model) == "sdpa"
    if ids is None or ids.ndim != 2 or "decoder_input_ids" in batch.inputs or not is_fused:
        return None
    return signature.adding(batch, attention_mask=derived.square_mask(ids))


def _packed(signature: Signature, batch: Batch) -> Batch | None:
    if signature.task is not Task.CAUSAL_LM or not signature.takes("position_ids"):
        return None
    inputs = derived.packed(batch.inputs)
    return Batch(inputs, {"labels": inputs.pop("labels")})


def _defaults(signature: Signature, batch: Batch) -> Batch | None:
    """Only the masks and the inputs themselves stay. The model makes up the rest, such as the decoder's ids."""
    kept = {"input_ids", *_masks(signature, batch), *([] if batch.labels else ["decoder_input_ids"])}
    names = [name for name, value in batch.inputs.items() if name not in kept and _is_index(value)]
    return _without(batch, [name for name in names if signature.is_optional(name)])


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point()


def _text_only(signature: Signature, batch: Batch) -> Batch | None:
    if "input_ids" not in batch.inputs or not any(map(is_float, batch.inputs.values())):
        return None
    others = [name for name in batch.inputs if not name.endswith(("input_ids", "attention_mask"))]
    return _without(batch, others) if all(map(signature.is_optional, others)) else None


def _far_positions(signature: Signature, batch: Batch) -> Batch | None:
    limit, positions = signature.position_limit or FARTHEST_POSITION, {}
    for prefix in ("", "decoder_"):
        if (ids := batch.inputs.get(f"{prefix}input_ids")) is not None and ids.shape[-1] <= limit:
            positions[f"{prefix}position_ids"] = derived.far_positions(ids, limit)
    return signature.adding(batch, **positions)


def _unlabelled(signature: Signature, batch: Batch) -> Batch | None:
    """Under replicas, that is all of the first one's rows."""
    labels = batch.labels.get("labels")
    if labels is None or labels.ndim != 2 or labels.is_floating_point() or not (labels == IGNORED).any():
        return None
    labels = labels.clone()
    labels[:: signature.replicas if signature.replicas > 1 else 3] = IGNORED
    return replace(batch, labels=batch.labels | {"labels": labels})


def _cache(signature: Signature, batch: Batch) -> Batch | None:
    """Given labels, an encoder-decoder model keeps none."""
    if not signature.takes("use_cache"):
        return None
    return replace(batch, labels={}) if batch.inputs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"} else batch


def _eval_mode(signature: Signature, batch: Batch) -> Batch | None:
    """Each replica would use batch statistics of its own."""
    return None if signature.replicas > 1 and batch_norms(signature.model) else batch


def _two_forwards(signature: Signature, batch: Batch) -> Batch | None:
    """At each call, DDP writes into the buffers, and autograd may have saved these from the first."""
    is_saved = batch_norms(signature.model) or not all(each.is_floating_point() for each in signature.model.buffers())
    return None if signature.replicas > 1 and is_saved else batch


def _input_gradient(signature: Signature, batch: Batch) -> Batch | None:
    """The reference would have every replica's inputs, and a rank its own alone."""
    return batch if signature.replicas == 1 and batch.inputs.keys() & DIFFERENTIABLE else None


def _unchanged(_: Signature, batch: Batch) -> Batch:
    """The check makes the call in another way."""
    return batch


_VALUES = {name: f"{name}=False" for name in ("use_cache", "return_dict", "is_causal")}
_VARIATIONS: dict[str, tuple[str, arguments.Maker]] = {
    "no-mask": ("no mask", lambda signature, batch: _without(batch, _masks(signature, batch))),
    "full-mask": ("a mask of all ones", lambda signature, batch: batch if _masks(signature, batch) else None),
    "left-padding": ("padded on the left", partial(_padded, "left")),
    "right-padding": ("padded on the right", partial(_padded, "right")),
    "bool-mask": ("a mask of booleans", _bool_mask),
    "4d-mask": ("a 4D mask", _square_mask),
    "packed": ("packed texts", _packed),
    "defaults": ("optional arguments left out", _defaults),
    "text-only": ("text alone", _text_only),
    "several-images": (
        "each joined with the next for two pictures or sounds",
        lambda signature, batch: reshaping.paired(batch, signature.tokens),
    ),
    "far-positions": ("positions up to {farthest}", _far_positions),
    "unlabelled": ("{some} with no labels", _unlabelled),
    "no-labels": ("no labels", lambda _, batch: replace(batch, labels={}) if batch.labels else None),
    "unused-experts": ("some experts unused", lambda signature, batch: batch if routers(signature.model) else None),
    "repeat": ("an earlier shape again", lambda _, batch: batch.rolled(1)),
    "eval-mode": ("eval mode", _eval_mode),
    "cache": ("a cache", _cache),
    "two-forwards": ("two forward passes before the backward pass", _two_forwards),
    "input-gradient": ("the inputs' gradients", _input_gradient),
    "autocast": ("under autocast", _unchanged),
    "search-settings": ("penalties and banned tokens", _unchanged),
    "positional": ("a positional argument", _unchanged),
    "grad-mode": ("gradients enabled", _unchanged),
    "load": ("after load_state_dict", _unchanged),
    "frozen": ("a layer frozen", _unchanged),
    "eager": ("eager", _unchanged),
    "static-cache": ("a static cache", _unchanged),
    "generation-config": ("the model's generation config", _unchanged),
}
