"""Reads from a call's arguments the facts that conditions test."""

import inspect
from typing import Any

import torch

from shardparity import compat
from shardparity.selftest.mutants.conditions import Facts

_MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values")
_TARGETS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")


def unit_of(config: Any) -> int:
    """The pixels or samples that make one token."""
    return int(getattr(config, "patch_size", None) or getattr(config, "inputs_to_logits_ratio", 1))


def read_facts(model: Any, arguments: dict[str, Any], last: Facts | None) -> Facts:
    defaults = {name: each.default for name, each in inspect.signature(model.forward).parameters.items()}
    given = {name: value for name, value in arguments.items() if not _is_default(value, defaults.get(name))}
    main = _first(given, _MAIN_INPUTS)
    main = given["encoder_outputs"][0] if main is None else main
    rows, length = main.shape[0], main.shape[-1 if main.ndim == 4 else 1] // unit_of(model.config)
    target = _first(given, _TARGETS) if model.config.is_encoder_decoder else None
    target_length = None if target is None else target.shape[1]
    cache = _first(given, compat.CACHE_NAMES)
    past, new = 0 if cache is None else int(cache.get_seq_length()), target_length or length
    shape = (rows, length, target_length)
    return Facts(
        given=frozenset(given),
        rows=rows,
        length=length,
        target_length=target_length,
        position=int(given["position_ids"].max()) if "position_ids" in given else past + new - 1,
        mask=_kind_of_mask(given.get("attention_mask")),
        cache="empty" if not past else "one" if new == 1 else "several",
        mode="train" if model.training else "eval",
        attention=str(compat.attention_implementation(model)),
        frozen="nothing" if all(weight.requires_grad for weight in model.parameters()) else "something",
        call="later" if last else "first",
        shape="changed" if last and shape != (last.rows, last.length, last.target_length) else "same",
    )


def _is_default(value: Any, default: Any) -> bool:
    return value is None or (isinstance(value, int) and value == default)


def _first(given: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((given[name] for name in names if name in given), None)


def _kind_of_mask(mask: Any) -> str:
    if mask is None:
        return "none"
    if not (isinstance(mask, torch.Tensor) and mask.ndim == 2):
        return "other"
    return "ones" if mask.all() else "right" if mask[:, 0].all() else "left"
