"""A setting that names a function of the user's. In Python, it may be the function itself."""

import inspect
import pickle
from collections.abc import Callable
from typing import Any

from pydantic import PlainValidator

from shardparity.system.errors import UsageError, nearest
from shardparity.system.importing import load_attribute
from shardparity.system.pickling import name_of, packed


class Handed(str):
    """The name of a function that was handed over, and which travels with it."""

    data: bytes


def function_or(*names: str) -> PlainValidator:
    def check(value: Any) -> str:
        if isinstance(value, Handed):
            return value
        if callable(value):
            handed = Handed(name_of(value))
            handed.data = packed(value, handed)
            return handed
        word = value.strip() if isinstance(value, str) else ""
        if ":" in word:
            return word
        if word.lower() in names:
            return word.lower()
        match = nearest(word, names)
        advice = f"did you mean '{match}'?" if match else f"use {', '.join([*names, 'module:function'])}"
        raise ValueError(f"{value!r:.60} is not known; {advice}")

    return PlainValidator(check)


def load_function(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = pickle.loads(name.data) if isinstance(name, Handed) else load_attribute(name)
    if not callable(found):
        raise UsageError(f"{name} is a {type(found).__name__}; name a function")
    return found


def call_on(function: Callable[..., Any], model: Any, mesh: Any) -> Any:
    """A function that has a parameter called `mesh` gets that too."""
    return function(model, mesh=mesh) if "mesh" in inspect.signature(function).parameters else function(model)
