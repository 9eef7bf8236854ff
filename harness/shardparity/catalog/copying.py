"""`copy.deepcopy` for models, several times quicker. Most of its time would go on each module's empty hook tables."""

import copy
from collections import OrderedDict
from functools import cache
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)
_IMMUTABLE = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, OrderedDict, set, list}
_WAYS_TO_DIFFER = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")


def copy_of(model: Model, instead: dict[int, Any] | None = None) -> Model:
    """`instead` gives, by an object's id, what the copy has in its place."""
    memo = dict(instead or {})
    modules, waiting = [], list[Any]([model])
    while waiting:
        module = waiting.pop()
        # A module with its own way to be copied is left to that, with all that it holds.
        if module is not None and id(module) not in memo and _is_copied_plainly(module.__class__):
            memo[id(module)] = object.__new__(type(module))
            modules.append(module)
            waiting += module._modules.values()
    for module in modules:
        state = nn.Module.__getstate__(module)
        vars(memo[id(module)]).update({name: _copied(value, memo) for name, value in state.items()})
    return copy.deepcopy(model, memo)


@cache
def _is_copied_plainly(kind: Any) -> bool:
    return all(getattr(kind, name, None) is getattr(nn.Module, name, None) for name in _WAYS_TO_DIFFER)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind in _CONTAINERS and not value:
        return memo.setdefault(id(value), kind())
    return copy.deepcopy(value, memo)
