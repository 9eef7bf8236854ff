"""`copy.deepcopy` for models, several times quicker. Most of its time would go on each module's empty hook tables."""

import copy
from collections import OrderedDict
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)
_IMMUTABLE = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, OrderedDict, set, list}
_WAYS_TO_DIFFER = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")


def copy_of(model: Model, instead: dict[int, Any] | None = None) -> Model:
    """`instead` gives, by an object's id, what the copy has in its place."""
    memo = dict(instead or {})
    modules = list(model.modules())
    if not all(map(_is_copied_plainly, set(map(type, modules)))):
        return copy.deepcopy(model, memo)
    modules = [module for module in modules if id(module) not in memo]
    memo |= {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        state = nn.Module.__getstate__(module)
        vars(memo[id(module)]).update({name: _copied(value, memo) for name, value in state.items()})
    copied: Model = memo[id(model)]
    return copied


def _is_copied_plainly(kind: Any) -> bool:
    return all(getattr(kind, name, None) is getattr(nn.Module, name, None) for name in _WAYS_TO_DIFFER)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind in _CONTAINERS and not value:
        return memo.setdefault(id(value), kind())
    return copy.deepcopy(value, memo)
