"""Short texts that tell tensors apart."""

import hashlib

import torch

_FINGERPRINT_ELEMENTS = 4096


def digest(tensor: torch.Tensor) -> str:
    content = "no data" if tensor.is_meta else hashlib.sha256(as_bytes(tensor).numpy().data).hexdigest()[:16]
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} with digest {content}"


def fingerprint(tensor: torch.Tensor) -> str:
    """Tells tensors apart by an even sample of their elements, which is quick at any size."""
    flat, step = tensor.detach().reshape(-1), tensor.numel() // _FINGERPRINT_ELEMENTS | 1
    return f"{flat.numel()} {digest((flat if step == 1 else flat[::step]).cpu())}"


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    # A single element counts as contiguous whatever its stride, but cannot then be reinterpreted.
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
