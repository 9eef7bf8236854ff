"""What a tensor holds: digests that tell tensors apart, and masks among its values."""

import torch
import xxhash

_FINGERPRINT_ELEMENTS = 4096
CACHED_ELEMENTS = 2**18
# Masks are written into scores as -1e4, -1e9 or the lowest float. Their rounding would swamp the rest.
MASK_MAGNITUDE = 5e3


def digest(tensor: torch.Tensor) -> str:
    content = "no data" if tensor.is_meta else hash_of(tensor)
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} with digest {content}"


def hash_of(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(as_bytes(tensor).numpy().data)


def fingerprint(tensor: torch.Tensor) -> str:
    """Tells tensors apart by an even sample of their elements, which is quick at any size."""
    flat, step = tensor.detach().reshape(-1), tensor.numel() // _FINGERPRINT_ELEMENTS | 1
    return f"{flat.numel()} {digest((flat if step == 1 else flat[::step]).cpu())}"


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    # A single element counts as contiguous whatever its stride, but cannot then be reinterpreted.
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def sum_of_squares(tensor: torch.Tensor) -> torch.Tensor:
    """In float64. On the CPU, such a copy of the whole would be slow to allocate, and a part stays in the cache."""
    is_large = tensor.is_cpu and not tensor.is_sparse and tensor.numel() > CACHED_ELEMENTS
    parts = tensor.reshape(-1).split(CACHED_ELEMENTS) if is_large else [tensor]
    return torch.stack([torch.linalg.vector_norm(part, dtype=torch.float64) for part in parts]).square().sum()


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """With zeros for masks, which would outweigh everything else."""
    return torch.where(tensor.abs() < MASK_MAGNITUDE, tensor, 0).double()
