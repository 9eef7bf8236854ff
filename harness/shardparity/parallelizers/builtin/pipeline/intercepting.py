"""Steps in between a model's glue and its units."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from shardparity import compat
from shardparity.catalog.units import Units
from shardparity.parallelizers.wrapping import Forward, wrap_method

Handler = Callable[[str, Forward, tuple[Any, ...], dict[str, Any]], Any]
Function = type[torch.autograd.Function]


@contextlib.contextmanager
def intercepting(units: Units, handler: Handler) -> Iterator[None]:
    """Sends calls to `handler`, except those that one unit makes to another."""
    inside = False

    def wrap(name: str, forward: Forward) -> Forward:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if inside:
                return forward(*args, **kwargs)
            inside = True
            try:
                return handler(name, forward, args, kwargs)
            finally:
                inside = False

        return call

    with compat.keeping_forwards(units.modules.values()), contextlib.ExitStack() as stack:
        for name, module in units.modules.items():
            stack.callback(wrap_method(module, functools.partial(wrap, name)))
        yield


def enclosing_functions() -> set[Function]:
    """The autograd functions whose `forward` is running, as that of a reversible stack is while it calls its layers."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return {frame.f_locals["cls"] for frame in frames if frame.f_code is torch.autograd.Function.apply.__code__}


@contextlib.contextmanager
def as_plain_code(functions: Iterable[Function]) -> Iterator[None]:
    """Such a function's own backward pass would need every stage's layers, so autograd records its forward instead."""
    with contextlib.ExitStack() as stack:
        for function in functions:
            setattr(function, "apply", functools.partial(_record, function))  # noqa: B010
            stack.callback(delattr, function, "apply")
        yield


def _record(function: Function, *args: Any) -> Any:
    lists = [(each, len(each)) for each in args if isinstance(each, list)]
    with _KeepRecording():
        result = function.forward(torch.autograd.function.FunctionCtx(), *args)
    # Only the function's result carries gradients, and not the hidden states that it appends to a list.
    for each, before in lists:
        each[before:] = tree_map_only(torch.Tensor, torch.Tensor.detach, each[before:])
    return result


class _KeepRecording(TorchFunctionMode):
    """Its layers switch autograd off, since they expect to be run again."""

    def __torch_function__(self, func: Forward, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func is torch._C._set_grad_enabled else func(*args, **(kwargs or {}))
