"""Any output of a model as named leaves."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from transformers import Cache

from shardparity.tensors.host import to_host

Fact = str | int | float | bool | None
OPAQUE = "an opaque "


def flatten(tree: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor | Fact]]:
    """Every leaf under a readable path. Each container's kind and length is a leaf too."""
    dot = f"{name}." if name else ""
    kind = f"type({name or 'output'})"
    if isinstance(tree, torch.Tensor):
        yield name or "output", to_host(tree)
    elif isinstance(tree, np.ndarray | np.number) and tree.dtype.kind in "biuf":
        yield kind, type(tree).__name__
        yield name or "output", torch.from_numpy(np.array(tree))
    elif isinstance(tree, torch.dtype | torch.device):
        # Each rank has a device of its own.
        yield name or "output", str(tree).partition(":")[0]
    elif tree is None or isinstance(tree, str | int | float | bool):
        yield name or "output", tree
    elif isinstance(tree, list | tuple):
        yield kind, f"{type(tree).__name__} of {len(tree)}"
        for index, item in enumerate(tree):
            yield from flatten(item, f"{name or 'output'}[{index}]")
    elif (parts := _parts(tree)) is not None:
        yield kind, type(tree).__name__
        for key, item in parts.items():
            yield from flatten(item, f"{dot}{key}")
    else:
        yield kind, OPAQUE + type(tree).__name__


def _parts(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if dataclasses.is_dataclass(tree):
        return {part.name: getattr(tree, part.name) for part in dataclasses.fields(tree)}
    if isinstance(tree, Cache) or _holds_tensors(tree):
        return dict(vars(tree))
    return None


def _holds_tensors(tree: Any) -> bool:
    if isinstance(tree, torch.nn.Module | type):
        return False
    kinds = (torch.Tensor, np.ndarray, float, list, tuple, dict)
    return any(isinstance(value, kinds) for value in getattr(tree, "__dict__", {}).values())
