"""Evidence that the model was split at all. Without it, agreement proves nothing."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardparity.core.plan import Plan
from shardparity.core.results import Evidence

_SPREADING_AXES = ("pp", "tp", "fsdp", "ep")
# A split may drop weights that nothing uses. Past this, the weights are somewhere that we cannot see.
_LEAST_VISIBLE_SHARE = 0.5


@dataclass(frozen=True)
class Holding:
    """The weights of one model on one rank, counted in elements so that a cast is not taken for a split."""

    elements: dict[str, int]
    bytes: int

    @property
    def total(self) -> int:
        return sum(self.elements.values())


def holding_of(model: nn.Module) -> Holding:
    elements, size = {}, 0
    for name, weight in model.named_parameters():
        local = _local(weight)
        # Whichever is less: a view into a flat buffer holds its own part, and an expanded scalar holds one.
        stored = 0 if local.is_meta else local.untyped_storage().nbytes() // local.element_size()
        elements[name] = min(local.numel(), stored)
        size += elements[name] * local.element_size()
    return Holding(elements, size)


def weigh(plan: Plan, whole: Holding, ranks: list[Holding]) -> tuple[Evidence, str | None]:
    """The evidence, and what is lacking from it."""
    evidence = Evidence(
        whole_bytes=whole.bytes,
        rank_bytes=[rank.bytes for rank in ranks],
        left_whole=_left_whole(whole, ranks),
    )
    return evidence, _doubt(plan, whole, ranks)


def _doubt(plan: Plan, whole: Holding, ranks: list[Holding]) -> str | None:
    if not plan.degrees:
        return "nothing was split: the plan has no degree above 1"
    if sum(rank.total for rank in ranks) < whole.total * _LEAST_VISIBLE_SHARE:
        return "no split can be seen: the parallel model's parameters() list under half of the weights"
    for axis in plan.degrees:
        if axis == "dp":
            return "no split can be seen along dp: the evidence for it is agreeing gradients, which are not compared"
        if axis in _SPREADING_AXES and not _spread_along(axis, plan, whole, ranks):
            return f"nothing was split along {axis}: {_shares(whole, ranks)}"
    if not plan.degrees.keys() & set(_SPREADING_AXES) and max(rank.total for rank in ranks) >= whole.total:
        return f"no split can be seen along {', '.join(plan.degrees)}: {_shares(whole, ranks)}"
    return None


def _spread_along(axis: str, plan: Plan, whole: Holding, ranks: list[Holding]) -> bool:
    if max(rank.total for rank in ranks) >= whole.total:
        return False
    others = [other for other in plan.degrees if other in _SPREADING_AXES and other != axis]
    if axis == "pp":
        # Stages hold different weights. Ranks that all dropped the same one have split nothing.
        held = {frozenset(name for name, count in rank.elements.items() if count) for rank in ranks}
        return len(held) > 1 or (not others and sum(rank.total for rank in ranks) <= whole.total * 1.5)
    # Among these ranks each stage's weights are whole unless this axis, or another like it, cuts them.
    copies = sum(rank.total for rank in ranks) / whole.total
    sliced = any(0 < count < _count(whole, name) for rank in ranks for name, count in rank.elements.items())
    return sliced or copies < plan.world_size / plan.pp * 0.9


def _shares(whole: Holding, ranks: list[Holding]) -> str:
    return f"the ranks hold {', '.join(f'{rank.total / max(whole.total, 1):.0%}' for rank in ranks)} of the weights"


def _count(holding: Holding, name: str) -> int:
    return holding.elements.get(name, 0)


def _left_whole(whole: Holding, ranks: list[Holding]) -> list[str]:
    """The outermost modules in which every rank holds every weight."""
    parts = {name: name.split(".") for name in whole.elements}
    kept = {name for name, count in whole.elements.items() if all(_count(rank, name) == count for rank in ranks)}
    cut = {".".join(parts[name][:depth]) for name in parts.keys() - kept for depth in range(len(parts[name]))}
    outermost = (
        next(prefix for depth in range(1, len(words) + 1) if (prefix := ".".join(words[:depth])) not in cut)
        for name, words in parts.items()
        if name in kept
    )
    return list(dict.fromkeys(outermost))


def _local(weight: torch.Tensor) -> torch.Tensor:
    return weight.to_local() if isinstance(weight, DTensor) else weight
