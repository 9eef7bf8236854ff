"""Attention masks within a tensor's values."""

import torch

# Masks are written into scores as -1e4, -1e9 or the lowest float. Their rounding would swamp the rest.
MASK_MAGNITUDE = 5e3


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """With zeros for masks, which would outweigh everything else."""
    return torch.where(tensor.abs() < MASK_MAGNITUDE, tensor, 0).double()
