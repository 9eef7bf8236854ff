"""While the model generates, each stage keeps the keys and values of its own layers alone.

The others are hollow: they have the shape by which masks and positions are sized, and no contents.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from shardparity.parallelizers.builtin.packing import hollow, is_hollow

Spot = tuple[int, int, str]
"""The cache, the layer, and `keys` or `values`."""


class StageCache:
    def __init__(self) -> None:
        self._caches: list[Cache] = []
        self._own: dict[Spot, torch.Tensor] = {}

    @contextlib.contextmanager
    def hidden(self, arguments: Any) -> Iterator[bool]:
        """For the length of a call, in which only hollow tensors travel. Yields whether it has a cache."""
        self._caches = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Cache)]
        self._hide({})
        try:
            yield bool(self._caches)
        finally:
            self._show()
            self._caches, self._own = [], {}

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """While one of this stage's units runs."""
        hollows = self._show()
        try:
            yield
        finally:
            self._hide(hollows)

    def _hide(self, hollows: dict[Spot, torch.Tensor]) -> None:
        for spot, layer, tensor in self._tensors():
            if tensor is self._own.get(spot) and spot in hollows:
                setattr(layer, spot[2], hollows[spot])
            elif not is_hollow(tensor):
                # Reordering beams fills a hollow tensor in, with NaN.
                if not tensor[(0,) * tensor.ndim].isnan():
                    self._own[spot] = tensor
                setattr(layer, spot[2], hollow(tensor.shape, tensor.dtype, tensor.device))

    def _show(self) -> dict[Spot, torch.Tensor]:
        hollows = {}
        for spot, layer, tensor in self._tensors():
            if spot in self._own and self._own[spot].shape == tensor.shape:
                hollows[spot] = tensor
                setattr(layer, spot[2], self._own[spot])
        return hollows

    def _tensors(self) -> Iterator[tuple[Spot, Any, torch.Tensor]]:
        parts = (part for cache in self._caches for part in (cache, *vars(cache).values()) if isinstance(part, Cache))
        for number, part in enumerate(parts):
            for index, layer in enumerate(vars(part).get("layers", ())):
                for name in ("keys", "values") if isinstance(layer, DynamicLayer) else ():
                    if isinstance(tensor := getattr(layer, name, None), torch.Tensor) and tensor.numel():
                        yield (number, index, name), layer, tensor
