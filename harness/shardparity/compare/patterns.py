"""The shape of an error. A pattern fits if undoing it brings the value within the limit."""

from collections.abc import Iterable

import torch

from shardparity.compare.observation import Measured
from shardparity.compare.standard import Standard
from shardparity.tensors.contents import MASK_MAGNITUDE, ordinary

Patterns = dict[str, str]
_MOST_ROWS_TO_MATCH = 2048


def patterns_of(
    standard: Standard, wanted: Measured, own: torch.Tensor, groups: Iterable[list[torch.Tensor]]
) -> Patterns:
    """`groups` holds this value from each group of ranks that this rank is in."""
    groups = list(groups)
    found = {
        "padded-rows": _in_padded_rows(standard, wanted, own),
        "constant-factor": _by_a_factor(standard, own),
        "summed-over-ranks": _as_a_sum(standard, groups),
        "rows-permuted": _permuted(standard, own),
    }
    return {name: particulars for name, particulars in found.items() if particulars}


def on_one_rank(wrong: Iterable[int], right: Iterable[int]) -> Patterns:
    ranks = set(wrong)
    return {"one-rank": f"wrong on rank {min(ranks)} only"} if len(ranks) == 1 and set(right) - ranks else {}


def first_step_is_right(standard: Standard, own: torch.Tensor) -> bool:
    return len(own) > 1 and standard.accepts(torch.cat([own[:1], standard.plain[1:]]))


def sums_up(standard: Standard, parts: list[torch.Tensor], divisor: int = 1) -> bool:
    if len(parts) < 2 or any(part.shape != standard.plain.shape for part in parts):
        return False
    return standard.accepts(torch.stack(parts).double().sum(0) / divisor)


def nearest_rows(rows: torch.Tensor, among: torch.Tensor, axis: int) -> torch.Tensor:
    """For each slice along the axis, the index of the nearest one in `among`."""
    these, those = (ordinary(each.movedim(axis, 0).reshape(each.shape[axis], -1)) for each in (rows, among))
    return torch.cdist(these, those).argmin(1)


def _in_padded_rows(standard: Standard, wanted: Measured, own: torch.Tensor) -> str | None:
    rows, axis = wanted.padded_rows, int(wanted.by_step)
    if rows is None or rows.all() or own.shape[axis : axis + 1] != rows.shape:
        return None
    mended = torch.where(rows.view(-1, *[1] * (own.ndim - axis - 1)), standard.plain, own)
    return "wrong in padded rows only" if standard.accepts(mended) else None


def _by_a_factor(standard: Standard, own: torch.Tensor) -> str | None:
    target = ordinary(standard.plain)
    if target.count_nonzero() < 2:
        return None
    factor = float((ordinary(own) * target).sum() / target.square().sum())
    fits = factor and standard.accepts(torch.where(own.abs() < MASK_MAGNITUDE, own.double() / factor, own))
    return f"right but for a constant factor of {factor:.4g}" if fits else None


def _as_a_sum(standard: Standard, groups: list[list[torch.Tensor]]) -> str | None:
    if any(sums_up(standard, parts) for parts in groups):
        return "right once summed over ranks"
    if any(sums_up(standard, parts, len(parts)) for parts in groups):
        return "right once summed over ranks and divided by their number"
    return None


def _permuted(standard: Standard, own: torch.Tensor) -> str | None:
    for axis, size in enumerate(own.shape):
        if 1 < size <= _MOST_ROWS_TO_MATCH:
            sources = nearest_rows(standard.plain, own, axis)
            if len(sources.unique()) == size and standard.accepts(own.index_select(axis, sources)):
                return "right but for the order of the rows" + (f" along axis {axis}" if axis else "")
    return None
