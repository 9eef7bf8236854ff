"""Per-model data, for what cannot be derived."""

import copy
from functools import cache, reduce
from operator import getitem
from typing import Any

from pydantic import Field

from shardparity.core.files import read_fixture
from shardparity.core.section import Section


class Recipe(Section):
    config: dict[str, Any] = Field(default_factory=dict)
    narrow: dict[str, Any] = Field(default_factory=dict)
    length: int = 13
    fixed_length: bool = False
    binary_labels: bool = False
    grows: tuple[str, ...] = ()

    def grown(self, growth: int, is_narrow: bool = False) -> dict[str, Any]:
        """A copy of `config`, with the lists of widths that `grows` names multiplied."""
        config = copy.deepcopy(self.config | (self.narrow if is_narrow else {}))
        for path in self.grows:
            *tables, name = path.split(".")
            owner = reduce(getitem, tables, config)
            owner[name] = [size * growth for size in owner[name]]
        return config


@cache
def recipe_for(model_type: str, class_name: str) -> Recipe:
    tables = read_fixture("recipes.toml")
    family, own = tables.get(model_type, {}), tables.get(class_name, {})
    config = family.get("config", {}) | own.get("config", {})
    return Recipe.parse(family | own | {"config": config}, f"the recipe for {class_name}")
