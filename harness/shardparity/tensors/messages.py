"""Tensors on their way between the processes of one run."""

import contextlib
import io
import pickle
from pathlib import Path
from typing import Any

import torch

from shardparity.system.pickling import Item, Pickled
from shardparity.tensors.contents import as_bytes


def dumps(message: Any) -> bytes:
    file = io.BytesIO()
    _Writer(file, pickle.HIGHEST_PROTOCOL).dump(message)
    return file.getvalue()


def pickled(item: Item, path: Path | None = None) -> Pickled[Item]:
    """With a `path` that can be written, it travels as that file, and is not copied in each process on its way."""
    if path:
        with contextlib.suppress(OSError):
            with path.open("wb") as file:
                _Writer(file, pickle.HIGHEST_PROTOCOL).dump(item)
            return Pickled(path)
    return Pickled(dumps(item))


class _Writer(pickle.Pickler):
    """Left to itself, each tensor would go through torch.save, which is slow for small ones."""

    def reducer_override(self, item: Any) -> Any:
        is_plain = type(item) is torch.Tensor and item.is_cpu and item.layout == torch.strided and not item.is_quantized
        is_lazy = is_plain and (item.requires_grad or item.is_conj() or item.is_neg())
        if is_lazy or not (is_plain and item.numel() and item.is_contiguous()):
            return NotImplemented
        return _tensor, (pickle.PickleBuffer(as_bytes(item).numpy().data), item.dtype, tuple(item.shape))


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # The copy has torch's own alignment, on which the last bit of a product can depend.
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()
