"""Expert parallelism. The ranks share a batch. Each holds some experts, and computes the tokens sent to those."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardparity.cases.coverage import NO_EXPERTS
from shardparity.catalog.determinism import routers
from shardparity.catalog.embedding_and_head import Slot
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.patching import Undo, using_attributes, using_weights
from shardparity.parallelizers.builtin.tensor.layers import sum_parts
from shardparity.parallelizers.builtin.tensor.shards import Cut, local_weights, shard
from shardparity.parallelizers.wrapping import Forward, around

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(eq=False)
class Bank:
    """A module whose weights have all its experts along their first axis."""

    path: str
    module: nn.Module
    count: int
    stacked: list[Slot]
    common: list[Slot]
    """Weights that every expert uses."""


class ExpertSplit:
    """Made from the whole model, before any other split."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.banks = [bank for path, module in model.named_modules() if (bank := _bank(path, module))]

    def reason_to_decline(self, size: int) -> str | None:
        if not self.banks:
            apart = [path for path, _ in self._model.named_modules() if path.endswith("experts")]
            if apart or routers(self._model):
                return "the model's experts are not stacked in one weight, which the built-in ep needs"
            return NO_EXPERTS
        misfit = next((bank for bank in self.banks if bank.count % size), None)
        return f"ep {size} does not divide the {misfit.count} experts of {misfit.path}" if misfit else None

    def install(self, mesh: DeviceMesh, undo: Undo) -> None:
        ranks = Ranks(mesh.get_group())
        shard(self._model, {slot: Cut(0) for bank in self.banks for slot in bank.stacked}, mesh, undo)
        for bank in self.banks:
            signature = inspect.signature(bank.module.forward)
            undo.callback(around(bank.module, partial(_forward, bank, ranks, signature)))


def _bank(path: str, module: nn.Module) -> Bank | None:
    count = next((value for name in _COUNTS if type(value := getattr(module, name, None)) is int), 0)
    is_named = type(module).__name__.endswith("Experts") and not path.endswith("shared_experts")
    if not (is_named and count > 1) or isinstance(module, nn.ModuleDict | nn.ModuleList):
        return None
    slots = [Slot.at(module, name) for name, _ in module.named_parameters()]
    # Some keep their experts' matrices end to end, and not on an axis of their own.
    stacked = [slot for slot in slots if slot.weight.ndim > 1 and len(slot.weight) % count == 0]
    is_known = len(inspect.signature(module.forward).parameters) in _WAYS and any(
        slot.weight.ndim > 1 for slot in slots
    )
    is_whole = all(slot in stacked for slot in slots if slot.weight.ndim > 2)
    others = [slot for slot in slots if slot not in stacked]
    return Bank(path, module, count, stacked, others) if is_known and is_whole else None


def _forward(
    bank: Bank, ranks: Ranks, signature: inspect.Signature, forward: Forward, /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    own, arguments = ranks.share(bank.count), signature.bind(*args, **kwargs).args
    counts = [
        (each, name, len(own))
        for each in bank.module.modules()
        for name in _COUNTS
        if vars(each).get(name) == bank.count
    ]
    weights = local_weights(bank.stacked) | {slot: ranks.fan_out(slot.weight) for slot in bank.common}
    with using_weights(weights), using_attributes(counts):
        return sum_parts(_WAYS[len(arguments)](forward, ranks, own, *arguments), ranks)


def _routed(
    forward: Forward, ranks: Ranks, own: range, states: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """The module is told each token's experts, and their shares in its output."""
    tokens, shares = ranks.fan_out(states).flatten(0, -2), ranks.fan_out(shares).flatten(0, -2)
    choices = choices.flatten(0, -2) - own.start
    is_own = (choices >= 0) & (choices < len(own))
    # One pair is always computed, so that a rank which was sent nothing still takes part in the backward pass.
    is_computed = is_own.clone()
    is_computed[:1, :1] = True
    rows, places = is_computed.nonzero(as_tuple=True)
    picked = tokens[rows].view(*[1] * (states.ndim - 2), len(rows), -1)
    outputs = forward(picked, (choices * is_own)[rows, places, None], (shares * is_own)[rows, places, None])
    by_place = outputs.new_zeros(*choices.shape, outputs.shape[-1]).index_put((rows, places), outputs.flatten(0, -2))
    return torch.sum(by_place, 1).view(*states.shape[:-1], -1)


def _sorted(forward: Forward, ranks: Ranks, own: range, states: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """The tokens come in the order of their experts, with the number that each has."""
    start, stop = sum(sizes[: own.start]), sum(sizes[: own.stop])
    return F.pad(
        forward(ranks.fan_out(states)[start:stop], sizes[own.start : own.stop]), (0, 0, start, len(states) - stop)
    )


def _repeated(forward: Forward, ranks: Ranks, own: range, states: torch.Tensor) -> torch.Tensor:
    """Every expert gets every token, scaled by its share."""
    rows = ranks.share(len(states))
    return F.pad(forward(ranks.cut(states, 0)), (0, 0, rows.start, len(states) - rows.stop))


_WAYS: dict[int, Forward] = {1: _repeated, 2: _sorted, 3: _routed}
"""By the number of arguments that the module takes."""
