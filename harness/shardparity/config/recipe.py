"""A few lines of data about one model type or class, for what cannot be derived."""

from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from shardparity.config.base import Integer, Section

Size = Annotated[Integer, Field(ge=0)] | str
"""A number, `rows`, or the name of a config field."""


class Drawn(Section):
    """A further input tensor. It holds normally distributed floats, unless `below` or `fill` is given."""

    shape: tuple[Size, ...]
    """Each size is a number, `"rows"`, or the name of a config field."""
    below: Size | None = None
    """Draw integers below this size."""
    as_floats: bool = False
    """Give those integers as floats."""
    fill: bool | int | float | None = None
    """Fill the tensor with this value."""


class Recipe(Section):
    """What the rules for tiny models and their inputs cannot work out for one model type or class.

    Your recipes are laid over those in `fixtures/recipes/`, where one may also be `like` another.

    ```toml
    [recipes.big_bird]
    config = { block_size = 2, num_random_blocks = 1 }
    length = 19

    [recipes.vit_mae]
    inputs.noise = { shape = ["rows", 16] }
    ```
    """

    start: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for the full-size config, where its defaults make no model."""
    config: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields of the tiny config. A table under a sub-config's name sets that one's fields. A type's `config` also
    applies where that type is another's sub-config.
    """
    narrow: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields that differ in bfloat16 and float16."""
    grows: tuple[str, ...] = ()
    """The lists of widths in `config` that grow with `tp`."""
    width: Annotated[Integer, Field(ge=4, multiple_of=4)] | None = None
    """The tiny model's width, in place of 48."""
    keep: tuple[str, ...] = ()
    """Patterns of fields that must not be shrunk."""

    length: Integer = Field(13, ge=2)
    """The length of the text."""
    fixed_length: bool = False
    """Whether every batch must have that length."""
    binary_labels: bool = False
    """Whether each token gets a label of 0 or 1."""
    placeholders: Annotated[Integer, Field(ge=1)] | None = None
    """How many tokens stand for an image or a sound."""
    inputs: dict[str, Drawn] = Field(default_factory=dict)
    """Further [tensors](#a-tensor-in-a-recipe), by the name of the argument."""
    labels: Drawn | None = None
    """One such tensor in place of the task's labels. Padding is ignored along the axis that is as long as the text."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments that are plain values."""
    omit: tuple[str, ...] = ()
    """Arguments that do not apply to the class."""

    @model_validator(mode="after")
    def _grows_lists(self) -> Self:
        for path in self.grows:
            widths: Any = self.config
            for name in path.split("."):
                widths = widths.get(name) if isinstance(widths, dict) else None
            if not (isinstance(widths, list) and all(type(width) is int for width in widths)):
                raise ValueError(f"grows names '{path}', which is no list of widths in config; add it there")
        return self
