"""Separates any object into a small description and its tensors, which travel apart."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch


def hollow(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that takes no memory, and of which only the shape travels."""
    tensor = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    vars(tensor)["is_hollow"] = True
    return tensor


def is_hollow(item: Any) -> bool:
    return type(item) is torch.Tensor and "is_hollow" in vars(item)


def pack(tree: Any, known: Mapping[int, str] | None = None) -> tuple[bytes, list[torch.Tensor]]:
    """`known` maps the id of each object that the other side has too, to the key that it has there."""
    file = io.BytesIO()
    packer = _Packer(file, known or {})
    packer.dump(tree)
    return file.getvalue(), packer.tensors


def unpack(
    description: bytes, tensors: Sequence[torch.Tensor], device: torch.device, known: Mapping[str, Any] | None = None
) -> Any:
    """Only ever given what a rank of the same job packed."""
    return _Unpacker(description, tensors, device, known or {}).load()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, known: Mapping[int, str]) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._known = known
        self._places: dict[int, int] = {}

    def persistent_id(self, item: Any) -> Any:
        if id(item) in self._known:
            return "known", self._known[id(item)]
        if is_hollow(item):
            return "hollow", (item.shape, item.dtype)
        if isinstance(item, torch.Tensor):
            if id(item) not in self._places:
                self._places[id(item)] = len(self.tensors)
                self.tensors.append(item)
            return "tensor", self._places[id(item)]
        if isinstance(item, torch.device) and item.type != "cpu":
            return "device", None
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(
        self, description: bytes, tensors: Sequence[torch.Tensor], device: torch.device, known: Mapping[str, Any]
    ) -> None:
        super().__init__(io.BytesIO(description))
        self._tensors, self._device, self._known = tensors, device, known

    def persistent_load(self, reference: Any) -> Any:
        kind, key = reference
        if kind == "known":
            return self._known[key]
        if kind == "hollow":
            return hollow(key[0], key[1], self._device)
        return self._tensors[key] if kind == "tensor" else self._device
