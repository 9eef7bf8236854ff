"""Evidence of a split that leaves the weights whole: given the same inputs, its ranks compute different products."""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardparity.config.plan import Plan
from shardparity.tensors.mesh import lines_along

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "convolution", "_grouped_mm")
# Two devices that compute the same product agree more closely.
_SAME = 1e-3

Products = list[tuple[tuple[int, ...], float]]
"""The shape and the norm of each, in the order in which a rank computed them."""


class WatchProducts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.products: Products = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            # It comes back here with the rank's own parts.
            return NotImplemented
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in _PRODUCTS or "attention" in name:
            first = tree_leaves(result)[0]
            if type(first) is torch.Tensor and not first.is_meta:
                self.products.append((tuple(first.shape), float(first.cpu().double().nan_to_num().norm())))
        return result


def share_the_work(plan: Plan, axis: str, ranks: list[Products]) -> bool:
    return any(_differ(ranks[first], ranks[other]) for first, *others in lines_along(plan, axis) for other in others)


def _differ(these: Products, those: Products) -> bool:
    return len(these) != len(those) or any(
        shape != other_shape or not math.isclose(norm, other, rel_tol=_SAME)
        for (shape, norm), (other_shape, other) in zip(these, those, strict=True)
    )
