"""A device that rounds more often than the CPU and is still right, for `--simulate`."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class SplitSums(TorchDispatchMode):
    """Adds a product from four rounded parts, and then any bias, as cuBLAS may with reduced-precision reductions."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name not in ("mm", "addmm", "bmm") or kwargs or not args[-1].is_floating_point():
            return func(*args, **(kwargs or {}))
        *bias, left, right = args
        parts = map(torch.matmul, left.tensor_split(4, -1), right.tensor_split(4, -2))
        return sum([*parts, *bias])
