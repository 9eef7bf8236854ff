"""Finds the recipe of a model: the shipped one, with the user's laid over it."""

import json
from functools import cache, reduce
from typing import Any

from shardparity.config.recipe import Recipe
from shardparity.system.files import read_fixture

_FILES = (
    "recipes/core.toml",
    "recipes/language.toml",
    "recipes/vision.toml",
    "recipes/audio.toml",
    "recipes/multimodal.toml",
)


@cache
def shipped_recipes() -> dict[str, Any]:
    return {name: table for file in _FILES for name, table in read_fixture(file).items()}


@cache
def recipe_for(model_type: str, class_name: str = "", own: str = "") -> Recipe:
    """`own` is the user's recipes, as JSON. The class's table is laid over the type's."""
    sources = (shipped_recipes(), json.loads(own or "{}"))
    tables = (_resolved(source.get(name, {})) for source in sources for name in (model_type, class_name))
    return Recipe.parse(reduce(overlaid, tables), f"the recipe for {class_name or model_type}")


def _resolved(table: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in table.items() if key != "like"}
    return overlaid(_resolved(shipped_recipes()[table["like"]]), own) if "like" in table else own


def overlaid(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """Tables within are merged too."""
    both = (key for key, value in upper.items() if isinstance(value, dict) and isinstance(lower.get(key), dict))
    return lower | upper | {key: overlaid(lower[key], upper[key]) for key in both}
