"""Copies and moves models. Most of `copy.deepcopy`'s time would go on each module's empty hook tables."""

import copy
from collections import OrderedDict
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

from shardparity.tensors.mapping import free_copy

Model = TypeVar("Model", bound=nn.Module)
_IMMUTABLE = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, OrderedDict, set, list}
_HOOK_TABLES = {name for name in vars(nn.Module()) if "hooks" in name}
_WAYS_TO_LEAVE_OUT = ("__deepcopy__", "__getstate__")
_OTHER_WAYS = ("__reduce__", "__reduce_ex__", "__setstate__", "__slots__")


def copy_of(model: Model, instead: dict[int, Any] | None = None) -> Model:
    """`instead` gives, by an object's id, what the copy has in its place."""
    memo = dict(instead or {})
    for module in _plain_modules(model, memo):
        state = nn.Module.__getstate__(module)
        for name, value in state.items():
            if (kind := type(value)) in _CONTAINERS and not value:
                state[name] = kind() if name in _HOOK_TABLES else memo.setdefault(id(value), kind())
            elif kind not in _IMMUTABLE:
                state[name] = _copied(value, memo)
        vars(memo[id(module)]).update(state)
    return copy.deepcopy(model, memo)


def move(model: Model, device: torch.device) -> Model:
    """`to`, which on a back end outside torch's tree would give each holder of a tied weight a copy of its own."""
    modules = list(model.modules())
    tensors = [each for module in modules for each in (*module._parameters.values(), *module._buffers.values())]
    if device.type == "cpu" and all(each is None or each.is_cpu for each in tensors):
        return model
    weights = [(module, name, weight) for module in modules for name, weight in module._parameters.items()]
    model.to(device)
    moved: dict[int, nn.Parameter | None] = {}
    for module, name, weight in weights:
        module._parameters[name] = moved.setdefault(id(weight), module._parameters[name])
    return model


def _plain_modules(module: Any, memo: dict[int, Any]) -> list[nn.Module]:
    """Those that have no way of their own to be copied, children first. Each gets an empty copy in `memo`."""
    if module is None or id(module) in memo or _overrides(module.__class__, _WAYS_TO_LEAVE_OUT):
        return []
    if _overrides(module.__class__, _OTHER_WAYS):
        own = []
    else:
        own, memo[id(module)] = [module], object.__new__(type(module))
    return [each for child in module._modules.values() for each in _plain_modules(child, memo)] + own


@cache
def _overrides(kind: Any, names: tuple[str, ...]) -> bool:
    return any(getattr(kind, name, None) is not getattr(nn.Module, name, None) for name in names)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is nn.Parameter:
        if (mapped := free_copy(value)) is not None:
            memo[id(value)] = nn.Parameter(mapped, value.requires_grad)
        return value.__deepcopy__(memo)
    if kind is dict and all(type(key) is str for key in value):
        own = memo[id(value)] = {}
        own.update({key: _copied(item, memo) for key, item in value.items()})
        return own
    return copy.deepcopy(value, memo)
