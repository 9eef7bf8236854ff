"""A device that computes badly, for `--simulate`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
# What each dtype's mantissa loses on the way to the next narrower one: TF32, bfloat16 and float8 e4m3.
_LOST_BITS = {torch.float32: 13, torch.float16: 3, torch.bfloat16: 4}


class NarrowProducts(TorchDispatchMode):
    """Rounds the inputs of matrix products to the next narrower format, as TF32 does to float32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _PRODUCTS and args[-1].dtype in _LOST_BITS:
            args = [*args[:-2], *map(_narrowed, args[-2:])]
        return func(*args, **(kwargs or {}))


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    bits = tensor.contiguous().view(torch.int32 if tensor.itemsize == 4 else torch.int16)
    step = 1 << _LOST_BITS[tensor.dtype]
    return ((bits + step // 2) & -step).view(tensor.dtype)
