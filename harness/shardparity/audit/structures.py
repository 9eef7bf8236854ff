"""The tensors in a model's arguments and outputs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    for _, part in _parts(value):
        yield from tensors_in(part)


def replace_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """In the order of `tensors_in`. Containers are changed in place where they can be, and so keep their attributes."""
    if isinstance(value, torch.Tensor):
        return change(value)
    changed = {key: new for key, old in _parts(value) if (new := replace_tensors(old, change)) is not old}
    if changed and isinstance(value, tuple):
        parts = [changed.get(index, part) for index, part in enumerate(value)]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    for key, new in changed.items():
        if isinstance(value, MutableMapping | list):
            value[key] = new
        else:
            object.__setattr__(value, key, new)
    return value


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []
