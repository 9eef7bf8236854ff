"""What is done to micro-batches before the model sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from shardparity.inputs.batch import IGNORED

Microbatch = Mapping[str, Any]
_SEQUENCES = ("input_ids", "inputs_embeds", "input_values")
_NOT_BY_TOKEN = ("visual_", "entity_", "pixel_")


def label_count(microbatch: Microbatch, shifts_labels: bool) -> int:
    """How many terms the model's loss averages over. With no labels by token, that is the rows."""
    labels, starts = microbatch.get("labels"), microbatch.get("start_positions")
    if isinstance(shifted := microbatch.get("shift_labels"), torch.Tensor):
        labels, shifts_labels = shifted, False
    if isinstance(labels, torch.Tensor) and labels.ndim and not labels.is_floating_point():
        return int(((labels[..., 1:] if shifts_labels else labels) != IGNORED).sum())
    if isinstance(starts, torch.Tensor) and "input_ids" in microbatch:
        return int((starts < microbatch.get("decoder_input_ids", microbatch["input_ids"]).shape[-1]).sum())
    return next((len(value) for value in microbatch.values() if isinstance(value, torch.Tensor) and value.ndim), 1)


def pad_to_one_length(
    microbatches: Sequence[Microbatch], config: Any, side: str, shifts_labels: bool
) -> list[dict[str, Any]]:
    """Sources are padded on `side`. Targets are always padded on the right, since a decoder starts on the left."""
    padded = [dict(microbatch) for microbatch in microbatches]
    has_targets = getattr(config, "is_encoder_decoder", False) or "input_ids" not in padded[0]
    source = next((name for name in _SEQUENCES if name in padded[0]), None)
    # Multiple choices come between the rows and the tokens.
    axis = padded[0][source].ndim - 1 if source == "input_ids" else 1
    if source and len({each[source].shape[axis] for each in padded}) > 1:
        for each in padded:
            each.setdefault("attention_mask", torch.ones(each[source].shape[: axis + 1]).long().to(each[source].device))

    for each in padded if shifts_labels and side == "left" else ():
        if "labels" in each:
            # A row's first token was predicted from nothing, and would now be predicted from padding.
            each["labels"] = F.pad(each["labels"][:, 1:], (1, 0), value=IGNORED)

    for each, before in zip(padded, [dict(each) for each in padded], strict=True):
        for name, value in before.items():
            if not isinstance(value, torch.Tensor) or name.startswith(_NOT_BY_TOKEN):
                continue
            is_target = value.ndim == 2 and (name.startswith("decoder_") or (name == "labels" and has_targets))
            if is_target:
                longest = max(other[name].shape[1] for other in microbatches if name in other)
                each[name] = _pad(value, 1, longest, _filler(name, config), "right")
            elif source:
                length = before[source].shape[axis]
                longest = max(other[source].shape[axis] for other in microbatches)
                if name.endswith("_positions") and value.ndim == 1 and not has_targets:
                    # A position past the end marks a question with no answer, and must stay past it.
                    each[name] = value + (longest - length) * ((value >= length) | (side == "left"))
                elif (
                    value.ndim > axis
                    and value.shape[axis] == length
                    and not (name == "labels" and value.is_floating_point())
                ):
                    each[name] = _pad(value, axis, longest, _filler(name, config), side)
    return padded


def _filler(name: str, config: Any) -> int:
    if name.endswith("input_ids"):
        return int(getattr(config, "pad_token_id", None) or 0)
    return IGNORED if name.endswith("labels") else 0


def _pad(tensor: torch.Tensor, axis: int, length: int, value: int, side: str) -> torch.Tensor:
    extra = length - tensor.shape[axis]
    widths = (extra, 0) if side == "left" else (0, extra)
    return F.pad(tensor, (*[0, 0] * (tensor.ndim - 1 - axis), *widths), value=value)
