"""What a fault does to a tensor."""

import torch
from torch.distributed.tensor import DTensor

from shardparity.selftest.mutants.mutant import Mutant


def corrupt(tensor: torch.Tensor, mutant: Mutant) -> torch.Tensor:
    """Keeps the shape, dtype and strides, so that only values can give the fault away."""
    if isinstance(tensor, DTensor):
        local = corrupt(tensor.to_local(), mutant)
        return DTensor.from_local(
            local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
        )
    return torch.empty_like(tensor).copy_(_values(tensor, mutant))


def _values(tensor: torch.Tensor, mutant: Mutant) -> torch.Tensor:
    name = mutant.corruption
    if name == "scaled":
        return tensor * mutant.factor
    if name == "zeroed":
        return tensor * 0
    if name in ("float16", "bfloat16"):
        return tensor.to(getattr(torch, name))
    # A module's output may have fewer axes in another kind of call.
    if mutant.axis >= tensor.ndim or not tensor.numel():
        return tensor
    if name == "shifted":
        return tensor.roll(1, mutant.axis)
    axis = tensor.ndim - 1 if name == "half-lost" else mutant.axis
    size = tensor.shape[axis]
    lost = torch.arange(size // 2 if name == "half-lost" else size - 1, size, device=tensor.device)
    return tensor.index_fill(axis, lost, 0)
