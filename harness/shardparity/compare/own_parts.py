"""A rank may keep the attentions and the cache of its own heads, or of its own layers, which is no fault."""

import re
from collections import defaultdict
from typing import Any

import torch

from shardparity.compare.observation import Measured, Observation
from shardparity.config.call_kinds import keyed, names_of, unkeyed
from shardparity.config.plan import Plan
from shardparity.tensors.mesh import lines_along

_HEAD_AXIS = 1
_BY_HEAD = re.compile(r"attentions|cache|past_|\.layers\[\d+\]\.(keys|values)")
# Rows, heads, tokens, and one or two more. Integers by head, such as hash buckets, may lack the last.
_LEAST_AXES = 4
_LAYER = re.compile(r"[\w.]*(cache|past_)[\w.]*\[\d+\]")
_WITHIN_A_CACHE = re.compile(r"type\([\w.]*(cache|past_)\w*\.")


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


def excuse_other_stages_caches(plan: Plan, references: list[Observation], observations: list[Observation]) -> bool:
    """A stage need not have a layer's cache that another stage of its pipeline answers for. Says if any lacked one."""
    excused = False
    for members in lines_along(plan, "pp") if plan.pp > 1 else ():
        group = [observations[rank] for rank in members]
        layers: dict[str, set[str]] = defaultdict(set)
        every = {name for seen in (references[members[0]], *group) for name in seen.values}
        every = {name for name in every if "cache" in name or "past_" in name}
        # A cache that grows as it is filled has shorter lists where layers are lacking.
        containers = set(filter(_WITHIN_A_CACHE.match, every))
        for name in every:
            if layer := _LAYER.search(name):
                layers[keyed(layer[0], unkeyed(name)[1])].add(name)
        for names in layers.values():
            lacking = [seen for seen in group if not any(_has_data(seen.values.get(name)) for name in names)]
            for seen in lacking if len(lacking) < len(group) else ():
                seen.elsewhere |= names | containers
                excused = True
        for seen in group:
            seen.values = {name: value for name, value in seen.values.items() if name not in seen.elsewhere}
    return excused


def _has_data(value: object) -> bool:
    tensor = value.tensor if isinstance(value, Measured) else value
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel() > 0
