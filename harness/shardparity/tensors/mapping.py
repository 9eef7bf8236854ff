"""Real weights, held once for all copies and processes: each copy maps the same file, and owns only what it writes."""

import contextlib
import ctypes
import mmap
import os
import shutil
from pathlib import Path

import torch
from torch import nn

from shardparity.tensors.contents import as_bytes, hash_of

_LEAST_ELEMENTS = 2**16
_FILE = "_shardparity_file"
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def map_weights(model: nn.Module, folder: Path | None) -> None:
    """In place. A checkpoint's own file will not do: its alignment can change the last bit of a product."""
    for weight in model.parameters():
        is_worth_it = weight.numel() >= _LEAST_ELEMENTS and weight.is_contiguous()
        mapped = _through_a_file(weight.data, folder) if folder and is_worth_it else None
        weight.data = weight.data.clone() if mapped is None else mapped


def map_for_now(model: nn.Module, folder: Path) -> None:
    """For changed weights that one run needs. Their files take the place of the last such model's."""
    shutil.rmtree(own := folder / "changed", ignore_errors=True)
    with contextlib.suppress(OSError):
        own.mkdir()
    map_weights(model, own)


def own_weights(model: nn.Module) -> None:
    """For code that writes all of a weight, or that may free or resize its storage, which a mapping does not allow."""
    for weight in (each for each in model.parameters() if _file_of(each)):
        weight.data = weight.data.clone()


def free_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy that takes no memory, if the tensor is mapped and has not been changed."""
    file = _file_of(tensor)
    if not (file and file.name == _name_for(tensor) and file.exists()):
        return None
    # It is known to hold what the file does, so its pages can go until they are next read.
    _madvise(tensor.data_ptr(), tensor.nbytes, mmap.MADV_DONTNEED)
    return _mapped_like(tensor, file)


def _file_of(tensor: torch.Tensor) -> Path | None:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    if not (is_plain and tensor.numel() >= _LEAST_ELEMENTS and tensor.is_contiguous()):
        return None
    storage = tensor.untyped_storage()
    return getattr(storage, _FILE, None) if storage.nbytes() == tensor.nbytes else None


def _through_a_file(values: torch.Tensor, folder: Path) -> torch.Tensor | None:
    """None if the disk is full, or is another machine's."""
    file = folder / _name_for(values)
    with contextlib.suppress(OSError):
        if not file.exists():
            partial = file.with_suffix(f".{os.getpid()}")
            partial.write_bytes(as_bytes(values).numpy().data)
            partial.replace(file)
        return _mapped_like(values, file)
    return None


def _name_for(values: torch.Tensor) -> str:
    return f"{values.nbytes}-{hash_of(values)}"


def _mapped_like(values: torch.Tensor, file: Path) -> torch.Tensor:
    mapped = torch.from_file(str(file), False, values.numel(), dtype=values.dtype).view(values.shape)
    setattr(mapped.untyped_storage(), _FILE, file)
    return mapped
