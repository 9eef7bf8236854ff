"""Wraps a method of one module, in a way that can be taken back."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def wrap_method(module: nn.Module, wrap: Callable[[Forward], Forward], name: str = "forward") -> Callable[[], None]:
    """Wraps a method of this one instance, keeping its signature, and returns how to undo that."""
    own, original = vars(module).get(name), getattr(module, name)
    vars(module)[name] = functools.wraps(original)(wrap(original))

    def undo() -> None:
        del vars(module)[name]
        if own is not None:
            vars(module)[name] = own

    return undo


def around(module: nn.Module, call: Callable[..., Any], name: str = "forward") -> Callable[[], None]:
    """Has `call(original, *args, **kwargs)` answer for the method."""
    return wrap_method(module, lambda original: lambda *args, **kwargs: call(original, *args, **kwargs), name)
