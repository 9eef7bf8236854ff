"""Tensor parallelism leaves each rank with the attentions and cache of its own heads, which is no fault."""

import re
from typing import Any

import torch

from shardparity.compare.observation import Measured, Observation
from shardparity.config.call_kinds import names_of, unkeyed
from shardparity.config.plan import Plan
from shardparity.tensors.mesh import lines_along

_HEAD_AXIS = 1
_BY_HEAD = re.compile(r"attentions|cache|past_|\.layers\[\d+\]\.(keys|values)")
# Rows, heads, tokens, and one or two more. Integers by head, such as hash buckets, may lack the last.
_LEAST_AXES = 4


def pool_heads(plan: Plan, references: list[Observation], observations: list[Observation]) -> list[str]:
    """Gives each rank its tp group's heads, side by side in rank order, wherever that makes its reference's shape.

    Returns the names of the values that were pooled.
    """
    pooled: dict[str, None] = {}
    for members in lines_along(plan, "tp") if plan.tp > 1 else ():
        reference, group = references[members[0]], [observations[rank] for rank in members]
        for name, value in reference.values.items():
            whole, shares = _tensor(value), [_tensor(seen.values.get(name)) for seen in group]
            is_by_head = name != reference.main and _BY_HEAD.search(unkeyed(name)[0])
            if is_by_head and (copies := _copies_of_each_head(shares, whole)):
                pooled[name] = None
                for place, seen in enumerate(group):
                    # Ranks that share a head are each judged on their own copy of it.
                    side_by_side = torch.cat(shares[place % copies :: copies], _HEAD_AXIS)
                    seen.values[name] = Measured(side_by_side) if isinstance(value, Measured) else side_by_side
    return names_of(pooled)


def _tensor(value: Any) -> Any:
    return value.tensor if isinstance(value, Measured) else value


def _copies_of_each_head(shares: list[Any], whole: Any) -> int:
    """0 unless the shares make up the whole. Where there are fewer heads than ranks, neighbours have the same one."""
    if not all(isinstance(tensor, torch.Tensor) for tensor in (whole, *shares)):
        return 0
    if whole.ndim < _LEAST_AXES - (not whole.is_floating_point()):
        return 0

    def other_axes(tensor: torch.Tensor) -> tuple[torch.dtype, list[int]]:
        return tensor.dtype, [size for axis, size in enumerate(tensor.shape) if axis != _HEAD_AXIS]

    if any(share.ndim != whole.ndim or other_axes(share) != other_axes(whole) for share in shares):
        return 0
    heads, held = whole.shape[_HEAD_AXIS], [share.shape[_HEAD_AXIS] for share in shares]
    if sum(held) == heads:
        return 1
    return len(shares) // heads if heads > 1 and set(held) == {1} and len(shares) % heads == 0 else 0
