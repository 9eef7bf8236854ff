"""A few lines of data about one model type or class, for what cannot be derived."""

from typing import Annotated

from pydantic import Field, JsonValue

from shardparity.core.section import Integer, Section

Size = Annotated[Integer, Field(ge=0)] | str
"""A number, `rows`, or the name of a config field."""


class Drawn(Section):
    """A tensor of normal floats, of integers under `below`, or of one value."""

    shape: tuple[Size, ...]
    below: Size | None = None
    as_floats: bool = False
    fill: bool | int | float | None = None


class Recipe(Section):
    start: dict[str, JsonValue] = Field(default_factory=dict)
    config: dict[str, JsonValue] = Field(default_factory=dict)
    narrow: dict[str, JsonValue] = Field(default_factory=dict)
    grows: tuple[str, ...] = ()
    width: Annotated[Integer, Field(ge=4, multiple_of=4)] | None = None
    keep: tuple[str, ...] = ()

    length: Integer = Field(13, ge=2)
    fixed_length: bool = False
    binary_labels: bool = False
    placeholders: Annotated[Integer, Field(ge=1)] | None = None
    inputs: dict[str, Drawn] = Field(default_factory=dict)
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    omit: tuple[str, ...] = ()
