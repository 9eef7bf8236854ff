"""Finds where in the unsplit model each of a twin's weights belongs, by its name or else by its contents."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardparity.compare.observation import to_host
from shardparity.core.errors import UnsupportedError
from shardparity.parallelizers.training.weights import Place, plain_name

_MOST_FUSED_PARTS = 3


def locate(twin: nn.Module, original: Mapping[str, torch.Tensor], ties: Mapping[str, str]) -> dict[str, Place]:
    """`ties` gives each name of a weight its first name, which `original` has it under."""
    places: dict[str, Place] = {}
    for name, weight in twin.named_parameters():
        first = ties.get(plain_name(name))
        if first and weight.shape == original[first].shape:
            # A copy that came untied keeps its own name, and so shows as a weight that the model does not have.
            is_copy = any(place.name == first and place.axis is None for place in places.values())
            places[name] = Place(plain_name(name) if is_copy else first)
            continue
        own = to_host(weight) if isinstance(weight, DTensor) else weight.detach().cpu()
        found = (place for each in ([first] if first else original) for place in _places_in(each, original[each], own))
        if (place := next(found, None)) is None:
            raise UnsupportedError(f"{name} is no weight of the unsplit model, nor a run of its rows or columns")
        places[name] = place
    if len({place.name for place in places.values()}) < len(places):
        raise UnsupportedError("one rank holds a weight in several pieces, which cannot be read as one")
    return places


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
