"""Runs a model without its arithmetic, and counts the memory that its tensors would take.

A hollow tensor is an ordinary one on the CPU, whose pages are never written. They read as zeros, and take no memory.
Unlike on the meta device, masks and ids keep their values, and torch chooses the CPU's own kernels.
"""

import mmap
import weakref
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

_aten = torch.ops.aten
# These take only a shape or a dtype from a tensor, or return the same memory without saying so.
_ALWAYS_RUN = {_aten.new_ones, _aten.new_full, _aten.ones_like, _aten.full_like, _aten._unsafe_view, _aten.set_}


class Hollow(TorchDispatchMode):
    """Any floats that are computed from a hollow tensor are hollow too."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0
        """In bytes, without the weights."""
        self._is_hollow: dict[int, bool] = {}
        """Of each storage that is alive."""
        self._shapes: dict[Any, Any] = {}

    def fill(self, skeleton: nn.Module) -> None:
        """Gives a model on the meta device hollow weights and buffers, and keeps its ties."""
        made: dict[int, Any] = {}
        for module in skeleton.modules():
            for table in (module._parameters, module._buffers, vars(module)):
                for name, each in table.items():
                    if isinstance(each, torch.Tensor) and each.is_meta:
                        if id(each) not in made:
                            own = _hollow_like(each)
                            self._follow(own, is_hollow=own.is_floating_point(), is_counted=False)
                            is_weight = isinstance(each, nn.Parameter)
                            made[id(each)] = each, nn.Parameter(own, each.requires_grad) if is_weight else own
                        table[name] = made[id(each)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        leaves, _ = tree_flatten((args, kwargs))
        given = _storages(leaves)
        may_skip = func.overloadpacket not in _ALWAYS_RUN and any(map(self._is_hollow.get, given))
        shapes = self._shapes_from(func, args, kwargs, leaves) if may_skip else None
        if func is _aten.empty.memory_format and torch.device(kwargs.get("device") or "cpu").type == "cpu":
            # Hollow values may be copied into it, which leaves it as it is.
            result = _hollow_like(func(*args, **kwargs | {"device": "meta"}))
        elif shapes is None:
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            result = kwargs.get("out", args[0])
            self._is_hollow |= {key: True for key in _storages(result) if key in self._is_hollow}
        else:
            result = tree_map_only(torch.Tensor, _hollow_like, shapes)
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and id(each.untyped_storage()) not in given:
                self._follow(each, is_hollow=may_skip and each.is_floating_point(), is_counted=True)
        return result

    def _shapes_from(self, func: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        """None for what must really run, since it gives more than floats, or its shape depends on values."""
        if torch.Tag.inplace_view in func.tags:
            return None
        key = func, *((each.shape, each.stride(), each.dtype) if torch.is_tensor(each) else each for each in leaves)
        if key not in self._shapes:
            args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
            try:
                found = func(*args, **kwargs | ({"device": "meta"} if kwargs.get("device") else {}))
            except (RuntimeError, TypeError):
                found = None
            floats = (
                each is None or (torch.is_tensor(each) and each.is_floating_point()) for each in tree_leaves(found)
            )
            self._shapes[key] = found if all(floats) else None
        return self._shapes[key]

    def _follow(self, tensor: torch.Tensor, is_hollow: bool, is_counted: bool) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._is_hollow:
            size = storage.nbytes() * is_counted
            self._is_hollow[id(storage)] = is_hollow
            self.held += size
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._forget, id(storage), size)

    def _forget(self, key: int, size: int) -> None:
        del self._is_hollow[key]
        self.held -= size


def _storages(values: Any) -> set[int]:
    return {id(each.untyped_storage()) for each in tree_leaves(values) if isinstance(each, torch.Tensor)}


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _hollow_like(tensor: torch.Tensor) -> torch.Tensor:
    pages = mmap.mmap(-1, max(tensor.itemsize, tensor.untyped_storage().nbytes()), flags=mmap.MAP_PRIVATE)
    flat = torch.frombuffer(pages, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
