"""Collectives that autograd can pass through.

Between them, a tensor is either the same on every rank, with the same gradient, or each rank's own.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F


class Ranks:
    """The ranks along one axis of the mesh."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        self._through_host = dist.get_backend(group) == "gloo"

    def share(self, length: int, rank: int | None = None) -> range:
        """A rank's part of an axis, as DTensor deals it: the last ranks go short."""
        each, rank = -(-length // self.size), self.rank if rank is None else rank
        return range(min(length, rank * each), min(length, (rank + 1) * each))

    def fan_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """Hands a common tensor to work that differs by rank, so that its gradient is the sum of the ranks'."""
        if not (torch.is_grad_enabled() and tensor.requires_grad):
            return tensor
        return _apply(_FanOut, tensor, self)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return _apply(_Sum, tensor, self)

    def gather(self, tensor: torch.Tensor, axis: int, length: int | None = None) -> torch.Tensor:
        """`length` is the whole axis's, where the ranks do not divide it."""
        length = tensor.shape[axis] * self.size if length is None else length
        return _apply(_Gather, tensor, self, axis, [len(self.share(length, rank)) for rank in range(self.size)])

    def cut(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        own = self.share(tensor.shape[axis])
        return self.fan_out(tensor).narrow(axis, own.start, len(own))

    def reduce(self, tensor: torch.Tensor, operation: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """Outside autograd."""
        buffer = tensor.detach().to(self._device(tensor), memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(buffer, operation, self._group)
        return buffer.to(tensor.device)

    def _concatenate(self, tensor: torch.Tensor, axis: int, lengths: Sequence[int]) -> torch.Tensor:
        last = tensor.movedim(axis, -1)
        own = F.pad(last, (0, max(lengths) - last.shape[-1])).to(self._device(tensor)).contiguous()
        parts = [torch.empty_like(own) for _ in lengths]
        dist.all_gather(parts, own, self._group)
        kept = [part[..., :length].movedim(-1, axis) for part, length in zip(parts, lengths, strict=True)]
        return torch.cat(kept, axis).contiguous().to(tensor.device)

    def _device(self, tensor: torch.Tensor) -> torch.device:
        return torch.device("cpu") if self._through_host else tensor.device


def _apply(function: type[torch.autograd.Function], *arguments: Any) -> torch.Tensor:
    result: torch.Tensor = function.apply(*arguments)
    return result


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        ctx.ranks = ranks
        # Not a view, so that the model may write into it.
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.ranks.reduce(gradient), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        return ranks.reduce(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, ranks: Ranks, axis: int, lengths: list[int]) -> torch.Tensor:
        ctx.own = (axis, sum(lengths[: ranks.rank]), lengths[ranks.rank])
        return ranks._concatenate(tensor, axis, lengths)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return gradient.narrow(*ctx.own), None, None, None
