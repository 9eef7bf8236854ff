"""Names each weight as the unsplit model does, whichever wrapper holds it."""

import gc
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..pieces import Local
from . import splits


class Weights:
    def __init__(self, met: Callable[[dict[str, Local]], None]) -> None:
        self.by_name: dict[str, torch.Tensor] = {}
        self.loose: set[str] = set()
        self.roots: list[nn.Module] = []
        self.wrappers: list[nn.Module] = []
        """Those that existed when a model was first met, whether or not the script calls them."""
        self._met = met
        self._names: dict[int, str] = {}
        self._modules: dict[int, str] = {}
        self._sharded: list[Any] = []

    def module_name(self, module: nn.Module) -> str:
        module = splits.unwrapped(module)
        if id(module) not in self._modules:
            self._meet(lambda each: each is module)
        return self._modules.get(id(module), "") or self.class_name(module)

    def is_named(self, module: nn.Module) -> bool:
        return id(module) in self._modules

    def start_again(self) -> None:
        for root in self.roots:
            self._met(_start_of(dict(self._tensors(root))))

    def known(self, weight: torch.Tensor) -> str | None:
        if id(weight) not in self._names and isinstance(weight, nn.Parameter):
            # FSDP2 swaps in a whole weight while a module runs, and sometimes after.
            for own in self._sharded:
                if (whole := getattr(own, "_unsharded_param", None)) is not None:
                    self._names[id(whole)] = self._names[id(own.sharded_param)]
        return self._names.get(id(weight))

    def name(self, weight: torch.Tensor) -> str:
        if self.known(weight) is None and not self.loose:
            self._meet(lambda module: any(each is weight for each in dict.values(module._parameters)))
        if (name := self.known(weight)) is None:
            self.loose.add(name := f"the optimizer's own tensor {len(self.loose) + 1} of shape {list(weight.shape)}")
            self._names[id(weight)], self.by_name[name] = name, weight
        return name

    @staticmethod
    def class_name(module: nn.Module) -> str:
        return splits.plain_class(splits.unwrapped(module)).__name__

    @staticmethod
    def count_elements(root: nn.Module) -> int:
        return sum(math.prod(splits.whole_shape(weight)) for weight in root.parameters())

    def _meet(self, is_wanted: Callable[[nn.Module], bool]) -> None:
        """A module does not know its parent, and a copied one never announced it. So the collector is asked."""
        modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
        self.wrappers = [each for each in modules if splits.is_a(each, *splits.OUTER_WRAPPERS)]
        parents = {id(child): each for each in modules for child in each._modules.values()}
        root, seen = next(filter(is_wanted, modules), None), set()
        while id(root) in parents and id(root) not in seen:
            seen.add(id(root))
            root = parents[id(root)]
        if root is not None:
            self._name_all(splits.unwrapped(root))

    def _name_all(self, root: nn.Module) -> None:
        if id(root) not in self._modules:
            alike = sum(self.class_name(each) == self.class_name(root) for each in self.roots)
            self._modules[id(root)] = f"{self.class_name(root)}{alike + 1 if alike else ''}" if self.roots else ""
            self.roots.append(root)
        self._sharded += [own for module in root.modules() for own in splits.fsdp_weights(module)]
        for path, module in _walk(root, self._modules[id(root)]):
            self._modules.setdefault(id(module), path)
        new = {}
        for name, tensor in self._tensors(root):
            if id(tensor) not in self._names:
                new[name] = tensor
                if isinstance(tensor, nn.Parameter):
                    self._names[id(tensor)], self.by_name[name] = name, tensor
        self._met(_start_of(new))

    def _tensors(self, root: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        """Its weights and buffers."""
        shards = {id(getattr(own, "_unsharded_param", None)): own.sharded_param for own in self._sharded}
        for path, module in _walk(root, self._modules[id(root)]):
            for name, tensor in (*dict.items(module._parameters), *module._buffers.items()):
                if tensor is not None:
                    yield f"{path}.{name}".lstrip("."), shards.get(id(tensor), tensor)


def _start_of(tensors: dict[str, torch.Tensor]) -> dict[str, Local]:
    return {name: splits.local(tensor) for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}


def _walk(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    yield path, (module := splits.unwrapped(module))
    for name, child in module.named_children():
        yield from _walk(child, f"{path}.{name}".lstrip("."))
