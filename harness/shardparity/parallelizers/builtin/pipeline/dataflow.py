"""Follows units' outputs through the glue, to learn which of them a later stage can still need.

Each storage refers to the sources that it was computed from, and nothing else refers to a source.
So a source lives exactly as long as the running `forward` keeps anything that depends on it.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class AbsentValueError(RuntimeError):
    """The forward pass needed the contents of a placeholder."""


@dataclass(eq=False)
class Source:
    name: str
    value: torch.Tensor | None
    """None where a placeholder stands in for it."""


class Dataflow(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._sources: WeakKeyDictionary[torch.UntypedStorage, frozenset[Source]] = WeakKeyDictionary()
        self._pinned: set[Source] = set()
        self._is_on = False

    def mark(self, tensor: torch.Tensor, source: Source) -> None:
        self._add(tensor, frozenset([source]))
        # Integers steer control flow through `tolist`, which no dispatch mode sees.
        if not tensor.is_floating_point():
            self._pinned.add(source)

    def require(self, tensors: Iterable[torch.Tensor], user: str) -> None:
        _require(self._sources_of(tensors), user)

    def saving_copies(self) -> contextlib.AbstractContextManager[Any]:
        """What autograd keeps for the backward pass must not count as needed by the forward pass."""

        def save(tensor: torch.Tensor) -> torch.Tensor:
            if not self._sources_of([tensor]):
                return tensor.detach()
            with self.paused() if self._is_on else contextlib.nullcontext():
                return tensor.detach().clone()

        return torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor)

    def __enter__(self) -> Any:
        self._is_on = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> Any:
        self._is_on = False
        return super().__exit__(*error)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        reads_shape_only = name.endswith("_like") or name.startswith("new_")
        sources = frozenset() if reads_shape_only else self._sources_of(_leaves([*args, *(kwargs or {}).values()]))
        result = func(*args, **(kwargs or {}))
        for leaf in _leaves([result]) if sources else ():
            if isinstance(leaf, torch.Tensor):
                self._add(leaf, sources)
            # What becomes an integer or a Python value may decide a branch or a shape, on every later stage too.
            if leaf is not None and not (isinstance(leaf, torch.Tensor) and leaf.is_floating_point()):
                _require(sources, name)
                self._pinned |= sources
        return result

    def _sources_of(self, leaves: Iterable[Any]) -> frozenset[Source]:
        storages = (leaf.untyped_storage() for leaf in leaves if _has_storage(leaf))
        return frozenset(source for storage in storages for source in self._sources.get(storage, ()))

    def _add(self, tensor: torch.Tensor, sources: frozenset[Source]) -> None:
        if not _has_storage(tensor):
            self._pinned |= sources
            return
        storage = tensor.untyped_storage()
        self._sources[storage] = self._sources.get(storage, frozenset()) | sources


def _leaves(values: Iterable[Any]) -> list[Any]:
    """An operator's arguments and results nest in lists and tuples alone, so pytree's slower walk is not needed."""
    return [leaf for each in values for leaf in (_leaves(each) if isinstance(each, list | tuple) else (each,))]


def _has_storage(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided


def _require(sources: frozenset[Source], user: str) -> None:
    if absent := [source.name for source in sources if source.value is None]:
        raise AbsentValueError(f"{user} needs {min(absent)}, which is not on this stage")
