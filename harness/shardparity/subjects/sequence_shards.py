"""Joins the outputs of a twin whose ranks each return their own part of the sequence."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_unflatten

from shardparity.tensors.contents import ordinary
from shardparity.tensors.host import to_host
from shardparity.tensors.sequences import ORDERS, positions

# Ranks that compute one loss agree more closely than this, in any dtype.
_SAME_LOSS = 1e-6


@dataclass
class SequenceShards:
    """Learned from one call, so that no later call can pass by being read in another way."""

    group: dist.ProcessGroup
    divisor: int
    """By which the ranks divide the sum of their gradients, and so how many times each one's part must count."""
    order: str = ORDERS[0]
    forms: set[tuple[int, tuple[int, ...]]] = field(default_factory=set)
    """Of the outputs that are shards: the sequence's axis, and their sizes but for that and the rows."""
    loss_factor: float | None = None
    """Where each rank has a loss of its own, what the sum of those is to be multiplied by."""

    @classmethod
    def find(cls, own: Any, unsplit: Any, group: dist.ProcessGroup, sums_gradients: bool) -> "SequenceShards | None":
        """Collective."""
        found, wholes = cls(group, 1 if sums_gradients else group.size()), dict(tree_flatten_with_path(unsplit)[0])
        for path, leaf in tree_flatten_with_path(own)[0]:
            whole: Any = wholes.get(path)
            if _is_plain(leaf) and _is_plain(whole) and leaf.ndim == whole.ndim:
                found._learn(found._from_every_rank(leaf), to_host(whole))
        return found if found.forms else None

    def __str__(self) -> str:
        loss = (
            "" if self.loss_factor is None else f", and their losses {'added' if self.loss_factor == 1 else 'averaged'}"
        )
        return f"each rank returned its own part of the sequence; the parts were joined in {self.order} order{loss}"

    def join(self, output: Any) -> Any:
        """Collective. Hidden states and the like are shards if they are as long as an output that is."""
        leaves, structure = tree_flatten(output)
        plain = [leaf for leaf in leaves if _is_plain(leaf)]
        starts = {leaf.shape[: axis + 1] for leaf in plain for axis, form in self.forms if _form(leaf, axis) == form}

        def joined(leaf: Any) -> Any:
            if not _is_plain(leaf):
                return leaf
            if not leaf.ndim and leaf.is_floating_point() and self.loss_factor is not None:
                total = torch.stack(self._from_every_rank(leaf)).sum().to(leaf) * self.loss_factor
                return leaf + (total - leaf).detach()
            start = next((each for each in starts if leaf.shape[: len(each)] == each), None)
            return leaf if start is None else self._whole(leaf, len(start) - 1)

        return tree_unflatten(list(map(joined, leaves)), structure)

    def _learn(self, parts: list[torch.Tensor], whole: torch.Tensor) -> None:
        if not whole.ndim:
            total = torch.stack(parts).sum()
            if whole.is_floating_point() and not all(each.isclose(parts[0], _SAME_LOSS) for each in parts):
                self.loss_factor = min((1.0, 1 / len(parts)), key=lambda factor: abs(float(total * factor - whole)))
            return
        axes = {axis for part in parts for axis in range(whole.ndim) if part.shape[axis] != whole.shape[axis]}
        if len(axes) != 1 or sum(part.shape[axis := min(axes)] for part in parts) != whole.shape[axis]:
            return
        if not self.forms:
            gaps = {order: (ordinary(_joined(parts, axis, order)) - ordinary(whole)).norm() for order in ORDERS}
            self.order = min(gaps, key=lambda order: float(gaps[order].nan_to_num(torch.inf)))
        self.forms.add((axis, _form(whole, axis)))

    def _whole(self, own: torch.Tensor, axis: int) -> torch.Tensor:
        parts = [part.to(own.device) for part in self._from_every_rank(own)]
        parts[self.group.rank()] = _Amplified.apply(own, self.divisor)
        return _joined(parts, axis, self.order)

    def _from_every_rank(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts: list[Any] = [None] * self.group.size()
        dist.all_gather_object(parts, to_host(own), self.group)
        return parts


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, DTensor)


def _form(tensor: torch.Tensor, axis: int) -> tuple[int, ...]:
    return tuple(0 if at in (0, axis) else size for at, size in enumerate(tensor.shape))


def _joined(parts: list[torch.Tensor], axis: int, order: str) -> torch.Tensor:
    together = torch.cat(parts, axis)
    places = torch.cat([positions(order, together.shape[axis], rank, len(parts)) for rank in range(len(parts))])
    return together.index_select(axis, places.argsort().to(together.device))


class _Amplified(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, factor: int) -> torch.Tensor:
        ctx.factor = factor
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * ctx.factor, None
