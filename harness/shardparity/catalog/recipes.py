"""Per-model data, for what cannot be derived."""

from functools import cache
from typing import Any

from pydantic import Field

from shardparity.core.files import read_fixture
from shardparity.core.section import Section


class Recipe(Section):
    config: dict[str, Any] = Field(default_factory=dict)
    length: int = 13
    binary_labels: bool = False


@cache
def recipe_for(model_type: str, class_name: str) -> Recipe:
    tables = read_fixture("recipes.toml")
    family, own = tables.get(model_type, {}), tables.get(class_name, {})
    config = family.get("config", {}) | own.get("config", {})
    return Recipe.parse(family | own | {"config": config}, f"the recipe for {class_name}")
