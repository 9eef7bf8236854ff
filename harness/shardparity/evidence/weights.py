"""Evidence that the weights were split at all. Without it, agreement proves nothing.

Weights are recognised by their contents, since a parallelizer may rename, wrap or re-register them.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn
from torch.distributed.tensor import DTensor

from shardparity.config.plan import Plan
from shardparity.results.result import Evidence
from shardparity.tensors.contents import fingerprint
from shardparity.tensors.mesh import lines_along

# A split may drop weights that nothing uses. Past this, the weights are somewhere that we cannot see.
_LEAST_VISIBLE_SHARE = 0.5


@dataclass(frozen=True)
class Held:
    name: str
    elements: int
    bytes: int
    is_weight: bool
    is_matrix: bool
    content: str


Holding = list[Held]
"""Each weight and buffer that has data on one rank, once for every name that it has."""


def holding_of(model: nn.Module) -> Holding:
    holding, counted = [], set()
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        size = local.numel() * local.element_size()
        # A weight that was freed may keep its shape, with no storage or a single number behind it.
        if size and not local.is_meta and local.untyped_storage().nbytes() >= size:
            is_weight = isinstance(tensor, nn.Parameter)
            own_bytes = size if is_weight and id(tensor) not in counted else 0
            holding.append(Held(name, local.numel(), own_bytes, is_weight, local.ndim > 1, fingerprint(local)))
            counted.add(id(tensor))
    return holding


def weigh(plan: Plan, whole: Holding, ranks: list[Holding], shown: Collection[str] = ()) -> tuple[Evidence, str | None]:
    """The evidence, and what is lacking from it. Along the axes that are `shown`, there is other evidence."""
    evidence = Evidence(
        whole_bytes=_bytes(whole), rank_bytes=[_bytes(rank) for rank in ranks], left_whole=_left_whole(whole, ranks)
    )
    return evidence, _lack(plan, whole, ranks, shown)


def _lack(plan: Plan, whole: Holding, ranks: list[Holding], shown: Collection[str]) -> str | None:
    weights = sum(held.elements for held in whole if held.bytes)
    if sum(_elements(rank) for rank in ranks) < weights * _LEAST_VISIBLE_SHARE:
        return "no split can be seen: the parallel model's parameters() list under half of the weights"
    for axis in (axis for axis in plan.degrees if axis not in ("dp", *shown)):
        if not any(_is_spread(whole, [ranks[rank] for rank in line]) for line in lines_along(plan, axis)):
            shares = ", ".join(f"{_bytes(rank) / max(_bytes(whole), 1):.0%}" for rank in ranks)
            work = "every rank computes the same products, " * (axis in plan.further_axes)
            return f"nothing was split along {axis}: {work}no weight matrix is shared out, and the ranks hold {shares}"
    return None


def _is_spread(whole: Holding, line: list[Holding]) -> bool:
    """The ranks hold different data, some matrix is not whole on all of them, and one holds less than the model."""
    distinct = {frozenset((held.name, held.content) for held in rank if held.elements > 1) for rank in line}
    # Counted, since layers that were cloned and never trained have equal contents.
    matrices = Counter(held.content for held in whole if held.is_weight and held.is_matrix)
    return (
        len(distinct) > 1
        and any(matrices - Counter(held.content for held in rank) for rank in line)
        and min(map(_elements, line)) < _elements(whole)
    )


def _bytes(holding: Holding) -> int:
    return sum(held.bytes for held in holding)


def _elements(holding: Holding) -> int:
    """Elements, so that a cast is not taken for a split. A tied weight counts twice, since a split may untie it."""
    return sum(held.elements for held in holding)


def _left_whole(whole: Holding, ranks: list[Holding]) -> list[str]:
    """The outermost modules of which every rank holds every weight."""
    common = set.intersection(*({held.content for held in rank} for rank in ranks))
    weights = [(held.name.split("."), held.content in common) for held in whole if held.is_weight]
    cut = {".".join(path[:depth]) for path, kept in weights if not kept for depth in range(len(path))}
    outermost = (
        next(prefix for depth in range(1, len(path) + 1) if (prefix := ".".join(path[:depth])) not in cut)
        for path, kept in weights
        if kept
    )
    return list(dict.fromkeys(outermost))
