"""Refuses a user's recipe that misspells a name."""

import contextlib
import inspect
from typing import Any

from transformers import CONFIG_MAPPING

from shardparity.catalog import classes
from shardparity.config.recipe import Recipe
from shardparity.system.errors import UsageError, nearest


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
