"""Turns the name after `--parallelizer` into a Parallelizer."""

import inspect
from collections.abc import Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from shardparity.config.parallelizers import SHIPPED
from shardparity.parallelizers.plain_function import PlainFunction
from shardparity.parallelizers.through_registry import OwnRegistry
from shardparity.system.errors import UsageError, nearest, one_line
from shardparity.system.importing import load_attribute

ENTRY_POINTS = "shardparity.parallelizers"


def load_parallelizer(name: str) -> Any:
    """An object with the protocol's methods."""
    return as_parallelizer(name, load_attribute(name) if ":" in name else _by_name(name))


def as_parallelizer(name: str, found: Any) -> Any:
    if inspect.isclass(found) and _splits(found):
        try:
            return found()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{name}() raised {one_line(error)}; name an instance instead") from None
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
        try:
            return point.load()
        except Exception as error:
            raise UsageError(f"loading '{name}' from {target} raised {one_line(error)}; mend that package") from None
    known = [*SHIPPED, *sorted(installed.names)]
    match = nearest(name, known)
    advice = f"did you mean '{match}'?" if match else f"use {', '.join(known)}, or name your own as module:attribute"
    raise UsageError(f"unknown parallelizer '{name}'; {advice}")
