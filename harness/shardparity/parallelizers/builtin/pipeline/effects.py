"""Records what a call returned and what it changed in its arguments, to repeat both on another rank.

This is how caches, and the lists that gather hidden states and attentions, cross stages with no code
of their own.
"""

from collections.abc import Iterable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from shardparity.parallelizers.builtin.packing import pack, unpack

Path = str
_OPAQUE = (nn.Module, PretrainedConfig, type, FunctionType, MethodType, ModuleType)
_SCALARS = (str, bytes, int, float, bool, type(None), torch.dtype, torch.device, torch.Size)


class Snapshot:
    """Everything that can be reached from a call's arguments, before the call."""

    def __init__(self, arguments: Any) -> None:
        self._objects: dict[Path, Any] = {}
        self._paths: dict[int, Path] = {}
        self._contents: dict[Path, Any] = {}
        self._versions: dict[Path, int] = {}
        self._visit(arguments, "")

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [item for item in self._objects.values() if isinstance(item, torch.Tensor)]

    def record(self, output: Any) -> tuple[bytes, list[torch.Tensor]]:
        changes = {
            path: now
            for path, before in self._contents.items()
            if not _same(before, now := _contents(self._objects[path]))
        }
        for path, version in self._versions.items():
            if self._objects[path]._version != version:
                # A view is another object, which travels, with the same storage and history.
                changes[path] = self._objects[path][...]
        return pack((output, changes), self._paths)

    def repeat(self, description: bytes, tensors: Sequence[torch.Tensor], device: torch.device) -> Any:
        output, changes = unpack(description, tensors, device, self._objects)
        for path, contents in changes.items():
            _fill(self._objects[path], contents)
        return output

    def restore(self) -> None:
        """Puts the containers back as they were."""
        for path, before in self._contents.items():
            if not _same(before, _contents(self._objects[path])):
                _fill(self._objects[path], before)

    def _visit(self, item: Any, path: Path) -> None:
        if isinstance(item, _SCALARS):
            return
        self._objects[path] = item
        if id(item) in self._paths:
            return
        if not isinstance(item, tuple):
            self._paths[id(item)] = path
        if isinstance(item, torch.Tensor):
            if not item.is_inference():
                self._versions[path] = item._version
            return
        contents = _contents(item)
        if contents is not None:
            self._contents[path] = contents
        for key, part in _entries(item if isinstance(item, tuple) else contents):
            self._visit(part, f"{path}/{key}")


def _contents(item: Any) -> list[Any] | dict[Any, Any] | None:
    """A shallow copy of whatever in `item` can change."""
    if isinstance(item, list):
        return list(item)
    if isinstance(item, dict):
        return dict(item.items())
    if hasattr(item, "__dict__") and not isinstance(item, (*_OPAQUE, tuple)):
        return dict(vars(item))
    return None


def _entries(contents: Any) -> Iterable[tuple[Any, Any]]:
    return contents.items() if isinstance(contents, dict) else enumerate(contents or ())


def _same(before: Any, now: Any) -> bool:
    return len(before) == len(now) and all(
        key == other_key and (old is new or (isinstance(old, _SCALARS) and type(old) is type(new) and old == new))
        for (key, old), (other_key, new) in zip(_entries(before), _entries(now), strict=True)
    )


def _fill(item: Any, contents: Any) -> None:
    if isinstance(item, torch.Tensor):
        item.copy_(contents)
    elif isinstance(item, list):
        item[:] = contents
    else:
        target = item if isinstance(item, dict) else vars(item)
        target.clear()
        for key, value in contents.items():
            target[key] = value
