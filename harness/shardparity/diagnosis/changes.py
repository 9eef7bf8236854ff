"""The weights and buffers that already differ once the model is split, before it has computed anything."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from shardparity.tensors.host import to_host
from shardparity.tensors.locating import Original
from shardparity.tensors.weights import Place, Shard, buffers_of, plain_name


@dataclass
class Inventory:
    """Of one rank."""

    changed: dict[str, str]
    held: list[Place]
    names: list[str]
    """Of all the unsplit model's weights."""
    has_strangers: bool
    """It has weights that could not be placed, and which may hold what seems to be lacking."""


class Before:
    def __init__(self, model: nn.Module) -> None:
        self._original = Original(model)
        self._trains = model.training
        self._buffers = {name: to_host(buffer) for name, buffer in model.named_buffers()}

    def inventory(self, twin: nn.Module, declared: Mapping[str, Shard]) -> Inventory:
        """Collective."""
        places, weights = self._original.places(twin, declared), dict(twin.named_parameters())
        changed = dict(self._changed_buffers(twin))
        holders: dict[str, str] = {}
        for name, place in places.items():
            if place is None:
                if (first := self._original.ties.get(plain_name(name))) and weights[name].numel():
                    changed[first] = "is no run of the original's rows or columns"
            elif how := self._change(weights[name], place):
                changed[place.name] = how
            elif holders.setdefault(place.name, name) != name and plain_name(name) in self._original.ties:
                changed[plain_name(name)] = f"is no longer tied to {plain_name(holders[place.name])}"
        held = [place for place in places.values() if place]
        return Inventory(changed, held, list(self._original.weights), len(held) < len(places))

    def _change(self, weight: nn.Parameter, place: Place) -> str | None:
        wanted, own = self._original.weights[place.name], to_host(weight)
        if place.axis is not None:
            wanted = wanted.index_select(place.axis, torch.tensor(place.indices).long())
            own = own.narrow(place.axis, 0, len(place.indices))
        if self._trains and weight.requires_grad == (place.name in self._original.frozen):
            return "is no longer frozen" if weight.requires_grad else "has become frozen"
        return _difference(own, wanted)

    def _changed_buffers(self, twin: nn.Module) -> Iterator[tuple[str, str]]:
        for name, buffer in buffers_of(twin).items():
            wanted = self._buffers.get(name)
            if wanted is not None and wanted.shape == buffer.shape and (how := _difference(to_host(buffer), wanted)):
                yield name, how


def changes_of(ranks: list[Inventory]) -> dict[str, str]:
    changed: dict[str, str] = {}
    for name in dict.fromkeys(name for own in ranks for name in own.changed):
        where = [rank for rank, own in enumerate(ranks) if name in own.changed]
        place = "every rank" if len(where) == len(ranks) > 1 else f"rank {', '.join(map(str, where))}"
        changed[name] = f"{ranks[where[0]].changed[name]}, on {place}"
    return changed if any(own.has_strangers for own in ranks) else changed | dict(_lacking(ranks))


def _lacking(ranks: list[Inventory]) -> Iterator[tuple[str, str]]:
    places: dict[str, list[Place]] = defaultdict(list)
    for place in (place for own in ranks for place in own.held):
        places[place.name].append(place)
    for name in ranks[0].names:
        if not places[name]:
            yield name, "is on no rank"
        elif len({place.axis for place in places[name]}) == 1 and (first := places[name][0]).axis is not None:
            lacking = set(range(first.length)).difference(*(place.indices for place in places[name]))
            if lacking:
                yield name, f"has {len(lacking)} entries along axis {first.axis} on no rank, from {min(lacking)}"


def _difference(own: torch.Tensor, wanted: torch.Tensor) -> str | None:
    if own.is_meta:
        return None
    if own.dtype != wanted.dtype:
        return f"is {own.dtype} and not {wanted.dtype}".replace("torch.", "")
    differing = (own != wanted) & ~(own.isnan() & wanted.isnan())
    return f"differs in {int(differing.sum())} of {own.numel()} elements" if differing.any() else None
