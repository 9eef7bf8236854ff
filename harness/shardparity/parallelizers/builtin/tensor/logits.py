"""Logits that stay split by vocabulary on their way through the model's own loss.

They look whole to the model's code. What keeps the vocabulary axis apart acts on this rank's part, softmax and
cross-entropy exchange a few numbers a token, and anything else gathers them first and so is right as well.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_map_only

from shardparity.parallelizers.builtin.collectives import Ranks

_FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_ELEMENTWISE = {Tensor.float, Tensor.double, Tensor.to, Tensor.contiguous, Tensor.tanh, torch.tanh}
_ARITHMETIC = {
    *(Tensor.add, Tensor.sub, Tensor.mul, Tensor.div),
    *(Tensor.__add__, Tensor.__sub__, Tensor.__mul__, Tensor.__truediv__),
}


class SplitLogits(Tensor):
    """Its own storage is one NaN, so that code which bypasses this class cannot get a plausible value."""

    part: Tensor
    ranks: Ranks
    _whole: Tensor | None

    @staticmethod
    def of(part: Tensor, vocabulary: int, ranks: Ranks) -> "SplitLogits":
        logits = Tensor._make_subclass(SplitLogits, part.new_full((), torch.nan).expand(*part.shape[:-1], vocabulary))
        logits.part, logits.ranks, logits._whole = part, ranks, None
        return logits

    def whole(self) -> Tensor:
        if self._whole is None:
            self._whole = self.ranks.gather(self.part, -1, self.shape[-1])
        return self._whole

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # Once gathered, they may have been written into.
        is_apart = args and isinstance(args[0], cls) and args[0]._whole is None
        if is_apart and not tree_any_only(cls, lambda _: True, (args[1:], kwargs)):
            result = args[0]._apart(func, *args[1:], **kwargs)
            if result is not None:
                return result
        whole_args, whole_kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*whole_args, **whole_kwargs)

    def _apart(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor | None:
        """None where the operation needs the whole vocabulary."""
        if func is F.cross_entropy and self.ndim == 2 and not kwargs.pop("label_smoothing", 0):
            loss = self._like(self._log_softmax(self.part.dtype))._likelihood(*args, **kwargs)
            return loss if loss is None or torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)
        if func is F.nll_loss and self.ndim == 2:
            return self._likelihood(*args, **kwargs)
        if func is F.log_softmax and kwargs.get("dim") in (-1, self.ndim - 1):
            dtype = kwargs.get("dtype") or self.dtype
            return self._like(self._log_softmax(dtype).to(dtype))
        part = self._own_part(func, args, kwargs)
        return None if part is None else self._like(part)

    def _own_part(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        vocabulary, last = self.shape[-1], self.ndim - 1
        if func in _ELEMENTWISE:
            return func(self.part, *args, **kwargs)
        if kwargs:
            return None
        if func in _ARITHMETIC:
            (other,) = args
            if isinstance(other, Tensor):
                other = self.ranks.cut(other, -1) if other.shape[-1:] == (vocabulary,) else self.ranks.fan_out(other)
            return func(self.part, other)
        if func in (Tensor.view, Tensor.reshape):
            sizes = tuple(args[0]) if isinstance(args[0], tuple | list) else args
            return self.part.reshape(*sizes[:-1], self.part.shape[-1]) if sizes[-1] == vocabulary else None
        if func is Tensor.transpose and all(axis % self.ndim != last for axis in args):
            return func(self.part, *args)
        if func is Tensor.__getitem__ and _keeps_last_axis(args[0], self.ndim):
            return operator.getitem(self.part, args[0])
        return None

    def _like(self, part: Tensor) -> "SplitLogits":
        return SplitLogits.of(part, self.shape[-1], self.ranks)

    def _log_softmax(self, dtype: torch.dtype) -> Tensor:
        ranks, part = self.ranks, self.part.to(torch.promote_types(dtype, torch.float32))
        part = part - ranks.reduce(part.amax(-1, keepdim=True), dist.ReduceOp.MAX)
        return part - ranks.fan_out(ranks.sum(part.exp().sum(-1, keepdim=True)).log())

    def _likelihood(
        self, target: Tensor, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean", **others: Any
    ) -> Tensor | None:
        is_plain = weight is None and not any(others.values()) and target.shape == self.shape[:1]
        if not is_plain or target.dtype != torch.long:
            return None
        counted, own = target != ignore_index, self.ranks.share(self.shape[-1])
        if bool((counted & ((target < 0) | (target >= self.shape[-1]))).any()):
            raise IndexError(f"a label is out of range: the vocabulary has {self.shape[-1]} tokens")
        is_here = counted & (target >= own.start) & (target < own.stop)
        here = F.nll_loss(self.part, (target - own.start).masked_fill(~is_here, -1), ignore_index=-1, reduction="none")
        losses = self.ranks.sum(here)
        return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


def make_whole(output: Any) -> Any:
    if not tree_any_only(SplitLogits, lambda _: True, output):
        return output
    return tree_map_only(SplitLogits, SplitLogits.whole, output)


def _keeps_last_axis(index: Any, axes: int) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(entry, slice | int) or entry is ... for entry in entries):
        return False
    reaches_it = len(entries) >= axes or any(entry is ... for entry in entries)
    return not reaches_it or entries[-1] is ... or entries[-1] == slice(None)
