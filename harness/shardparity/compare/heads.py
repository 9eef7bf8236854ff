"""Tensor parallelism leaves each rank with the attentions and cache of its own heads, which is no fault."""

import torch

from shardparity.compare.evidence import lines_along
from shardparity.compare.observation import Measured, Observation
from shardparity.core.plan import Plan

_HEAD_AXIS = 1


def pool_heads(plan: Plan, reference: Observation, observations: list[Observation]) -> list[str]:
    """Gives each rank its tp group's heads, side by side in rank order, wherever that makes the reference's shape.

    Returns the names of the values that were pooled.
    """
    if plan.tp == 1:
        return []
    groups = lines_along(plan, "tp")
    pooled = {}
    for name, whole in reference.values.items():
        if isinstance(whole, Measured) and whole.tensor.ndim == 4 and name != reference.main:
            for group in ([observations[rank] for rank in members] for members in groups):
                shares = [value.tensor for seen in group if isinstance(value := seen.values.get(name), Measured)]
                if len(shares) == plan.tp and _make_up(shares, whole.tensor):
                    pooled[name] = Measured(torch.cat(shares, _HEAD_AXIS))
                    for seen in group:
                        seen.values[name] = pooled[name]
    return list(pooled)


def _make_up(shares: list[torch.Tensor], whole: torch.Tensor) -> bool:
    def other_axes(tensor: torch.Tensor) -> tuple[torch.dtype, list[int]]:
        return tensor.dtype, [size for axis, size in enumerate(tensor.shape) if axis != _HEAD_AXIS]

    alike = all(other_axes(share) == other_axes(whole) for share in shares)
    return alike and sum(share.shape[_HEAD_AXIS] for share in shares) == whole.shape[_HEAD_AXIS]
