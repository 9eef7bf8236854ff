"""Pickles a module as it would be unsplit: without wrappers, their hooks, or anything that belongs to the ranks."""

import contextlib
import importlib
import io
import pickle
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch
from torch import nn

from .recorder import splits

_NOT_THE_MODELS = ("Trainer", "Fabric", "Accelerator", "Optimizer", "DataLoader", "SummaryWriter", "IOBase", "_IOBase")
_DROPPED = "dropped"


def dumps(value: Any, stand_in: Callable[[torch.Tensor], Any]) -> bytes:
    file = io.BytesIO()
    with _script_by_value():
        _Pickler(file, stand_in).dump(value)
    return file.getvalue()


@contextlib.contextmanager
def _script_by_value() -> Iterator[None]:
    """In a spawned process the script is `__mp_main__`, which cloudpickle takes for a module that can be imported."""
    is_spawned = (script := sys.modules["__main__"]).__name__ == "__mp_main__"
    if is_spawned:
        cloudpickle.register_pickle_by_value(script)
    try:
        yield
    finally:
        if is_spawned:
            cloudpickle.unregister_pickle_by_value(script)


def loads(data: bytes, tensor_for: Callable[[Any], torch.Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return None if key == _DROPPED else tensor_for(key)

    return Unpickler(io.BytesIO(data)).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, stand_in: Callable[[torch.Tensor], Any]) -> None:
        super().__init__(file)
        self._stand_in = stand_in

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in (str, int, bool, float, dict, tuple, list, types.NoneType) or issubclass(kind, nn.Module):
            return None
        if issubclass(kind, torch.Tensor):
            return self._stand_in(value)
        is_dropped = kind is weakref.ref or kind.__module__ == "_thread" or splits.is_a(value, *_NOT_THE_MODELS)
        is_code = kind is types.FunctionType or issubclass(kind, type)
        return (
            _DROPPED if is_dropped or (splits.is_foreign(value) and not (is_code and _is_importable(value))) else None
        )

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            if (within := splits.inner(value)) is not None:
                return _same, (within,)
            return _blank, (splits.plain_class(value),), _state(value), None, None, _fill_module
        if isinstance(value, types.FunctionType):
            if (uncompiled := vars(value).get("_torchdynamo_orig_callable")) is not None:
                return _same, (uncompiled,)
            module = sys.modules.get(home := splits.home(value))
            # cloudpickle would copy the globals of a library's inner function, which its other functions share.
            if (
                getattr(module, "__spec__", None)
                and home not in ("__main__", "__mp_main__")
                and not _is_importable(value)
            ):
                state = value.__defaults__, value.__kwdefaults__, vars(value), value.__closure__ or ()
                return _blank_function, (value.__code__, home), state, None, None, _fill_function
        return super().reducer_override(value)


def _is_importable(value: Any) -> bool:
    found = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _state(module: nn.Module) -> dict[str, Any]:
    state = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
    state["_parameters"] = dict(dict.items(module._parameters))
    # accelerate's autocast is recorded as the call's precision.
    if "_original_forward" in state:
        state["forward"] = state.pop("_original_forward")
    if splits.is_foreign(state.get("forward")):
        del state["forward"]
    for name, hooks in state.items():
        if "_hooks" in name and isinstance(hooks, dict):
            is_needed = name.startswith(("_forward", "_backward"))
            state[name] = OrderedDict(item for item in hooks.items() if is_needed and not splits.is_foreign(item[1]))
    return state


def _same(value: Any) -> Any:
    return value


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill_module(module: nn.Module, state: dict[str, Any]) -> None:
    vars(module).update(state)
    # The constructor of a transformers model lists there which outputs it can give, such as a router's logits.
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None and hasattr(type(module), "_can_record_outputs"):
        registry.setdefault(str(type(module)), module._can_record_outputs)


def _blank_function(code: types.CodeType, home: str) -> Any:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(home)), closure=cells)


def _fill_function(function: Any, state: Any) -> None:
    function.__defaults__, function.__kwdefaults__, attributes, cells = state
    vars(function).update(attributes)
    for own, cell in zip(function.__closure__ or (), cells, strict=True):
        if cell != types.CellType():
            own.cell_contents = cell.cell_contents
