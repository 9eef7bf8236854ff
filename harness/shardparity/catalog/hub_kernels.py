"""Kernels from the Hub are remote code, which transformers fetches and runs unasked."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import nn

from shardparity import compat
from shardparity.system.errors import UnsupportedError

# transformers reads it too, though only on some of its ways to the Hub.
_VARIABLE = "USE_HUB_KERNELS"


def forbid() -> None:
    os.environ[_VARIABLE] = "0"


def use_in(model: nn.Module) -> None:
    """From here on, this process may fetch them."""
    if not hasattr(model, "set_use_kernels"):
        raise UnsupportedError(f"this version of transformers has no Hub kernels for {type(model).__name__}")
    os.environ[_VARIABLE] = "1"
    model.set_use_kernels(True)  # type: ignore[operator]


def note_on_use() -> str:
    """Without any kernel, a pass would say nothing of them."""
    if not (names := sorted({str(each.metadata.name) for each in import_module("kernels").get_loaded_kernels()})):
        raise UnsupportedError("no Hub kernel was loaded for this model on this device; drop --hub-kernels")
    return f"the split model had these Hub kernels: {', '.join(names)}"


def guard_fetching() -> None:
    def guarded(fetch: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        if os.environ.get(_VARIABLE) != "1":
            # On this error, transformers falls back to its plain code where it has some.
            raise FileNotFoundError(f"{name} is a Hub kernel, which only a split model gets, and with --hub-kernels")
        return fetch(name, *args, **kwargs)

    compat.wrap_kernel_fetching(guarded)
