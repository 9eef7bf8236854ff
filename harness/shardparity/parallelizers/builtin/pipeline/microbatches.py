"""Cuts a call's arguments into micro-batches, and joins their tapes into one for the whole batch.

The last stage replays the joined tape, so the head and the loss see every row at once. That is why no
loss needs to be re-weighted, even a contrastive one.
"""

import copy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardparity.parallelizers.builtin.pipeline.effects import Snapshot
from shardparity.parallelizers.builtin.pipeline.tape import Absent, Entry, Tape
from shardparity.tensors.contents import ordinary

# As vectors, these run along the tokens, even where there happen to be as many tokens as rows.
_PER_TOKEN = {"position_ids", "decoder_position_ids", "cache_position"}


@dataclass(frozen=True)
class RowAxis:
    axis: int
    per_row: int


Axes = dict[tuple[int, str, int], RowAxis | None]
"""For each tensor on a tape, the axis that runs along the rows, or None if it has none."""


@dataclass(frozen=True)
class Arguments:
    """A call to the model, with the names of its positional arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]

    @property
    def rows(self) -> int:
        """1 where the batch must stay whole, as with a filled cache."""
        leading = {_leading(name, value) for name, value in self.named()} - {None, 1}
        return (leading.pop() or 1) if len(leading) == 1 else 1

    @property
    def kind(self) -> str:
        """The same for calls that differ only in their sizes and contents."""

        def describe(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.ndim, value.dtype
            return value if isinstance(value, bool | int | str | None) else type(value).__name__

        return repr([(name, describe(value)) for name, value in self.named()])

    def select(self, rows: slice) -> "Arguments":
        total = self.rows

        def cut(name: str, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return (value[rows] if _leading(name, value) == total else value).clone()
            if type(value) is dict:
                return {key: cut(key, item) for key, item in value.items()}
            if type(value) is tuple:
                return tuple(cut(name, item) for item in value)
            # An empty cache is filled by each micro-batch, and the caller's own by the final replay.
            return copy.deepcopy(value)

        values = [cut(name, value) for name, value in self.named()]
        count = len(self.args)
        return Arguments(tuple(values[:count]), dict(zip(self.kwargs, values[count:], strict=True)), self.names)

    def copied(self) -> "Arguments":
        """For one run of the glue, which may write into its arguments, as when it clamps an answer's position."""
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (self.args, self.kwargs))
        return Arguments(args, kwargs, self.names)

    def named(self) -> list[tuple[str, Any]]:
        names = [*self.names, *[""] * len(self.args)]
        return [*zip(names, self.args, strict=False), *self.kwargs.items()]


def _leading(name: str, value: Any) -> int | None:
    """The rows that an argument has: None if it has none, and 0 if it cannot be cut."""
    if isinstance(value, torch.Tensor):
        return None if value.ndim == 0 or (value.ndim == 1 and name in _PER_TOKEN) else len(value)
    if type(value) is dict:
        parts = [part for item in value.values() for part in (item if type(item) is tuple else [item])]
        sizes = {_leading(name, part) for part in parts} - {None}
        return 0 if len(sizes) > 1 else next(iter(sizes), None)
    return 0 if isinstance(value, list) or Snapshot(value).tensors else None


def split_rows(rows: int, microbatches: int) -> list[slice]:
    """As even as can be, the first ones taking the extra rows, and none empty."""
    count = min(rows, microbatches)
    sizes = [rows // count + (index < rows % count) for index in range(count)]
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def find_axes(tapes: list[Tape], sizes: list[int]) -> Axes:
    """Reads the row axes off micro-batches of different sizes. A tensor that fits no pattern is left out."""
    axes: Axes = {}
    for position, entries in enumerate(_aligned(tapes)):
        for index, parts in enumerate(zip(*(entry.tensors for entry in entries), strict=True)):
            first = parts[0].shape
            along = [RowAxis(axis, size // sizes[0]) for axis, size in enumerate(first) if size % sizes[0] == 0]
            for candidate in (None, *along):
                if _fits(parts, sizes, candidate):
                    axes[position, entries[0].unit, index] = candidate
                    break
    return axes


def require_rows_apart(one: Tape, other: Tape, axes: Axes) -> None:
    """Both begin with the same row, which must have come to the same. Else joining would give a wrong answer."""
    for position, entries in enumerate(zip(one.entries, other.entries, strict=True)):
        for index, parts in enumerate(zip(*(entry.tensors for entry in entries), strict=True)):
            along = axes.get((position, entries[0].unit, index))
            if along and all(isinstance(part, torch.Tensor) and part.is_floating_point() for part in parts):
                first, second = (ordinary(part.detach().narrow(along.axis, 0, along.per_row).cpu()) for part in parts)
                if (first - second).norm() > 2 * torch.finfo(parts[0].dtype).eps ** 0.5 * first.norm():
                    raise RuntimeError(f"what {entries[0].unit} gives for one row depends on the others")


def join(tapes: list[Tape], sizes: list[int], axes: Axes) -> Tape:
    """A tensor that cannot be joined becomes absent, which is harmless unless something needs it."""
    joined = []
    for position, entries in enumerate(_aligned(tapes)):
        unit, tensors = entries[0].unit, []
        for index, parts in enumerate(zip(*(entry.tensors for entry in entries), strict=True)):
            key = (position, unit, index)
            known = key in axes and _fits(parts, sizes, axes[key])
            tensors.append(_join(parts, sum(sizes), axes[key]) if known else Absent(parts[0].shape, parts[0].dtype))
        joined.append(Entry(unit, entries[0].description, tensors))
    return Tape(joined)


def _aligned(tapes: list[Tape]) -> list[tuple[Entry, ...]]:
    if len({tuple((entry.unit, entry.description) for entry in tape.entries) for tape in tapes}) > 1:
        raise RuntimeError("the micro-batches took different paths through the model")
    return list(zip(*(tape.entries for tape in tapes), strict=True))


def _shape(like: torch.Size, rows: int, along: RowAxis | None) -> torch.Size:
    return torch.Size(rows * along.per_row if along and axis == along.axis else size for axis, size in enumerate(like))


def _fits(parts: tuple[torch.Tensor | Absent, ...], sizes: list[int], along: RowAxis | None) -> bool:
    return all(part.shape == _shape(parts[0].shape, rows, along) for part, rows in zip(parts, sizes, strict=True))


def _join(parts: tuple[torch.Tensor | Absent, ...], rows: int, along: RowAxis | None) -> torch.Tensor | Absent:
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if len(tensors) == len(parts):
        if along:
            return torch.cat(tensors, along.axis)
        if all(torch.equal(tensor, tensors[0]) for tensor in tensors):
            return tensors[0]
    return Absent(_shape(parts[0].shape, rows, along), parts[0].dtype)
