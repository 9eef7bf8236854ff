"""Finds the recipe of a model: the shipped one, with the user's laid over it."""

import contextlib
import inspect
import json
from functools import cache, reduce
from typing import Any

from transformers import CONFIG_MAPPING

from shardparity.catalog import classes
from shardparity.config.recipe import Recipe
from shardparity.system.errors import UsageError, nearest
from shardparity.system.files import read_fixture

_FILES = [f"recipes/{name}.toml" for name in ("core", "language", "vision", "audio", "multimodal")]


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


def check_recipes(recipes: dict[str, Recipe]) -> None:
    """A misspelt name would otherwise change nothing, and say nothing."""
    for name, recipe in recipes.items():
        spec = classes.find_class(name)
        model_type = spec.model_type if spec else name
        if model_type in CONFIG_MAPPING and not recipe.start:
            with contextlib.suppress(ImportError):
                _check_fields(name, recipe, CONFIG_MAPPING[model_type])
        # A name that is near none may be of a sub-config, or of remote code.
        elif model_type not in CONFIG_MAPPING and (
            match := nearest(name, [*CONFIG_MAPPING.keys(), *classes.specs_by_class()], 0.85)
        ):
            raise UsageError(f"recipes.{name} names no model type or class; did you mean '{match}'?")


def _check_fields(name: str, recipe: Recipe, config_class: Any) -> None:
    known = [*inspect.signature(config_class).parameters, *config_class.attribute_map]
    for field in recipe.config | recipe.narrow:
        if field not in known and (match := nearest(field, known, 0.9)):
            raise UsageError(f"recipes.{name} sets '{field}', which its config lacks; did you mean '{match}'?")
