"""A few lines of data about one model type or class, for what cannot be derived."""

from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from shardparity.config.base import Integer, Section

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
    labels: Drawn | None = None
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    omit: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _grows_lists(self) -> Self:
        for path in self.grows:
            widths: Any = self.config
            for name in path.split("."):
                widths = widths.get(name) if isinstance(widths, dict) else None
            if not (isinstance(widths, list) and all(type(width) is int for width in widths)):
                raise ValueError(f"grows names '{path}', which is no list of widths in config; add it there")
        return self
