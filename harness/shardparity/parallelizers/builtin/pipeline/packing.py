"""Separates any object into a small description and its tensors, which travel apart."""

import io
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch


def pack(tree: Any, known: Mapping[int, Hashable] | None = None) -> tuple[bytes, list[torch.Tensor]]:
    """`known` maps the id of each object that the other side has too, to the key that it has there."""
    tensors: list[torch.Tensor] = []
    places: dict[int, int] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if known and id(item) in known:
                return "known", known[id(item)]
            if isinstance(item, torch.Tensor):
                if id(item) not in places:
                    places[id(item)] = len(tensors)
                    tensors.append(item)
                return "tensor", places[id(item)]
            if isinstance(item, torch.device) and item.type != "cpu":
                return "device", None
            return None

    file = io.BytesIO()
    Packer(file).dump(tree)
    return file.getvalue(), tensors


def unpack(
    description: bytes,
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    known: Mapping[Any, Any] | None = None,
) -> Any:
    """Only ever given what a rank of the same job packed."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            kind, key = reference
            if kind == "known":
                return (known or {})[key]
            return tensors[key] if kind == "tensor" else device

    return Unpacker(io.BytesIO(description)).load()
