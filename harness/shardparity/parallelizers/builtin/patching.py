"""Changes to a model that can be taken back: swapped weights, and values swapped in for the length of a call."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardparity.catalog.embedding_and_head import Slot
from shardparity.tensors.gathering import small_ones_whole
from shardparity.tensors.host import full_tensor

Attribute = tuple[Any, str, Any]
"""An object, the name of one of its attributes, and a value for it."""
Undo = contextlib.ExitStack
"""Collects how to take each change back. Closing it does so, the last change first."""


def slots_of(model: nn.Module) -> dict[nn.Parameter, list[Slot]]:
    """Each weight, with every place that holds it."""
    slots: dict[nn.Parameter, list[Slot]] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.setdefault(weight, []).append(Slot(module, name))
    return slots


def put_weight(slots: list[Slot], weight: Any) -> None:
    for module, name in slots:
        module._parameters[name] = weight


def refill(weights: list[tuple[nn.Parameter, list[Slot]]]) -> None:
    """Collective. Gathers what is in each weight's slots into that weight, which still has its hooks."""
    small = small_ones_whole({at: slots[0].weight for at, (_, slots) in enumerate(weights)})
    for at, (weight, slots) in enumerate(weights):
        now = slots[0].weight
        value = small[at] if at in small else full_tensor(now).detach()
        weight.data = value.to(weight.device, memory_format=torch.contiguous_format, copy=True)
        put_weight(slots, weight.requires_grad_(now.requires_grad))


@contextlib.contextmanager
def using_weights(weights: Mapping[Slot, torch.Tensor]) -> Iterator[None]:
    before = {slot: slot.weight for slot in weights}
    for slot, weight in weights.items():
        put_weight([slot], weight)
    try:
        yield
    finally:
        for slot, weight in before.items():
            put_weight([slot], weight)


@contextlib.contextmanager
def using_attributes(values: Sequence[Attribute]) -> Iterator[None]:
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in values]
    for owner, name, value in values:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


def first_of(output: Any) -> torch.Tensor:
    """A layer's result, which a few layers return at the head of a tuple."""
    result: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return result


def with_first(output: Any, result: torch.Tensor) -> Any:
    return (result, *output[1:]) if isinstance(output, tuple) else result
