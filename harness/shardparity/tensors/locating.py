"""Finds where in the unsplit model each of a twin's weights belongs: as declared, by its name, or by its contents."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardparity.system.errors import UnsupportedError, UsageError, suggestion
from shardparity.tensors.host import to_host
from shardparity.tensors.weights import Place, Shard, plain_name

_MOST_FUSED_PARTS = 3


class Original:
    """The weights of a model as they were before it was split."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = {name: to_host(weight) for name, weight in model.named_parameters()}
        self.frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        firsts = {weight: name for name, weight in model.named_parameters()}
        self.ties = {name: firsts[weight] for name, weight in model.named_parameters(remove_duplicate=False)}
        """For each name of a weight its first name, which `weights` has it under."""

    def locate(self, twin: nn.Module, declared: Mapping[str, Shard]) -> dict[str, Place]:
        places: dict[str, Place] = {}
        for name, place in self.places(twin, declared).items():
            if place is None:
                raise UnsupportedError(
                    f"{name} is no weight of the unsplit model, nor a run of its rows or columns; "
                    "say what it is in the parallelizer's shards()"
                )
            # A copy that came untied keeps its own name, and so shows as a weight that the model does not have.
            is_copy = plain_name(name) in self.ties and any(each.name == place.name for each in places.values())
            places[name] = dataclasses.replace(place, name=plain_name(name)) if is_copy else place
        if len({place.name for place in places.values()}) < len(places):
            raise UnsupportedError("one rank holds a weight in several pieces, which cannot be read as one")
        return places

    def places(self, twin: nn.Module, declared: Mapping[str, Shard]) -> dict[str, Place | None]:
        every = dict(twin.named_parameters(remove_duplicate=False))
        for name in declared.keys() - every.keys():
            raise UsageError(f"shards() names {name}, which the split model lacks; {suggestion(name, every)[:200]}")
        shards = {id(every[name]): shard for name, shard in declared.items()}
        return {
            name: self._declared(name, weight, shards[id(weight)])
            if id(weight) in shards
            else self._found(name, weight)
            for name, weight in twin.named_parameters()
        }

    def _declared(self, name: str, weight: torch.Tensor, shard: Shard) -> Place:
        if not isinstance(shard, Shard):
            raise UsageError(f"shards() gives {name} a {type(shard).__name__}; give it a shardparity.Shard")
        if shard.name not in self.ties:
            advice = suggestion(shard.name, self.ties)[:200]
            raise UsageError(f"shards() makes {name} a part of {shard.name}, which the unsplit model lacks; {advice}")
        first = self.ties[shard.name]
        whole, indices = list(self.weights[first].shape), tuple(map(int, shard.indices))
        if shard.axis is None and list(weight.shape) == whole:
            return Place(first)
        if shard.axis is not None and -len(whole) <= shard.axis < len(whole) == weight.ndim:
            axis = shard.axis % len(whole)
            others_fit = all(
                own == size for at, (own, size) in enumerate(zip(weight.shape, whole, strict=True)) if at != axis
            )
            if others_fit and len(indices) <= weight.shape[axis] and all(0 <= at < whole[axis] for at in indices):
                return Place(first, axis, indices, whole[axis])
        raise UsageError(
            f"{name} has the shape {list(weight.shape)}, and cannot be that part of {shard.name}, {whole}; "
            "correct its axis and indices in shards()"
        )

    def _found(self, name: str, weight: torch.Tensor) -> Place | None:
        first = self.ties.get(plain_name(name))
        if first and weight.shape == self.weights[first].shape:
            return Place(first)
        own = to_host(weight) if isinstance(weight, DTensor) else weight.detach().cpu()
        names = [first] if first else self.weights
        return next((place for each in names for place in _places_in(each, self.weights[each], own)), None)


def _places_in(name: str, whole: torch.Tensor, own: torch.Tensor) -> Iterator[Place]:
    axes = [axis for axis, sizes in enumerate(zip(whole.shape, own.shape, strict=False)) if len(set(sizes)) > 1]
    if whole.ndim != own.ndim or whole.dtype != own.dtype or len(axes) > 1:
        return
    if not axes:
        yield from [Place(name)] if torch.equal(whole, own) else []
        return
    (axis,) = axes
    rows, own_rows = whole.movedim(axis, 0), own.movedim(axis, 0)
    if not len(own_rows):
        yield Place(name, axis, (), len(rows))
        return
    for start in (rows == own_rows[0]).reshape(len(rows), -1).all(1).nonzero().view(-1).tolist():
        for parts in range(1, _MOST_FUSED_PARTS + 1):
            firsts = torch.arange(parts)[:, None] * (len(rows) // parts) + start
            indices = (firsts + torch.arange(len(own_rows) // parts)).view(-1)
            if len(indices) == len(own_rows) and indices[-1] < len(rows) and torch.equal(rows[indices], own_rows):
                yield Place(name, axis, tuple(indices.tolist()), len(rows))
        # The last part of a weight that the ranks do not divide may be padded to the length of the others.
        rest = len(rows) - start
        if len(own_rows) / 2 < rest < len(own_rows) and torch.equal(rows[start:], own_rows[:rest]):
            yield Place(name, axis, tuple(range(start, len(rows))), len(rows))
