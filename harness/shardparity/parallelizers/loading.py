"""Turns the name after `--parallelizer` into a Parallelizer."""

import inspect
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from torch import nn

from shardparity.config.parallelizers import SHIPPED
from shardparity.parallelizers.protocol import Context
from shardparity.parallelizers.through_registry import OwnRegistry
from shardparity.system.errors import UsageError, nearest, refusing
from shardparity.system.importing import load_attribute

ENTRY_POINTS = "shardparity.parallelizers"


def load_parallelizer(name: str) -> Any:
    """An object with the protocol's methods."""
    return as_parallelizer(name, load_attribute(name) if ":" in name else _by_name(name))


def as_parallelizer(name: str, found: Any) -> Any:
    if inspect.isclass(found) and _splits(found):
        with refusing(f"{name}() raised", "name an instance instead"):
            return found()
    if _splits(found):
        return found
    if isinstance(found, Mapping):
        return OwnRegistry(name, found)
    if callable(found):
        return PlainFunction(found)
    raise UsageError(
        f"{name} is a {type(found).__name__}; name a function(model, mesh), an object with parallelize(), "
        "or a dict from pretrained to pipelined classes"
    )


def _splits(found: Any) -> bool:
    return hasattr(found, "parallelize") or hasattr(found, "from_pretrained")


def _by_name(name: str) -> Any:
    if name in SHIPPED:
        return resolve_name(SHIPPED[name].target)
    installed = entry_points(group=ENTRY_POINTS)
    targets = {point.value: point for point in installed.select(name=name)}
    if len(targets) > 1:
        raise UsageError(f"several packages call their parallelizer '{name}'; name one of {', '.join(targets)}")
    for target, point in targets.items():
        with refusing(f"loading '{name}' from {target} raised", "mend that package"):
            return point.load()
    known = [*SHIPPED, *sorted(installed.names)]
    match = nearest(name, known)
    advice = f"did you mean '{match}'?" if match else f"use {', '.join(known)}, or name your own as module:attribute"
    raise UsageError(f"unknown parallelizer '{name}'; {advice}")


class PlainFunction:
    """A `function(model, mesh) -> model` as a Parallelizer."""

    def __init__(self, function: Callable[..., nn.Module]) -> None:
        self.function = function

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        try:
            inspect.signature(self.function).bind(model, context.mesh, **context.options)
        except TypeError as error:
            call = ", ".join(["model", "mesh", *(f"{name}=..." for name in context.options)])
            raise UsageError(f"the parallelizer cannot be called with ({call}): {error}; make the two agree") from None
        return self.function(model, context.mesh, **context.options)
