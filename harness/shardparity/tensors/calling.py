"""Arguments go by name everywhere. A name also says if its value is given by position, or to the loss alone."""

from collections.abc import Callable, Mapping
from typing import Any


class Positional(str):
    place: int


class Target(str):
    """What the user's loss function compares the output with."""


def positional(name: str, place: int) -> Positional:
    own = Positional(name)
    own.place = place
    return own


def for_the_model(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if not isinstance(name, Target)}


def call_with(model: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Arguments that follow one which was left out are given by name."""
    keywords, first = for_the_model(arguments), list[Any]()
    names = {name.place: name for name in keywords if isinstance(name, Positional)}
    while len(first) in names:
        first.append(keywords.pop(names[len(first)]))
    return model(*first, **keywords)
