"""Derives a tiny config, with no neutral values, from a class's default one."""

import math
from functools import cache
from typing import Any

from transformers import PretrainedConfig

from shardparity import compat
from shardparity.catalog.recipes import recipe_for
from shardparity.core.files import read_fixture
from shardparity.core.plan import Plan
from shardparity.core.spec import ModelSpec, Task

LABEL_COUNT = 3
_HIGHEST_KEPT_TOKEN_ID = 100
_SPARE_TOKEN_IDS = range(6, 20)


def growth_for(plan: Plan) -> int:
    """By how much widths and head counts grow, so that every tp rank gets two heads and a key-value head."""
    return plan.tp // math.gcd(plan.tp, 2)


def tiny_config(spec: ModelSpec, config_class: Any, growth: int = 1, is_narrow: bool = False) -> Any:
    recipe = recipe_for(spec.model_type, spec.class_name).grown(growth, is_narrow)
    values = _changes(config_class(), set(recipe), growth)
    if spec.task is Task.CAUSAL_LM:
        if "is_decoder" in compat.config_fields(config_class):
            values["is_decoder"] = True
        if {"encoder_layers", "decoder_layers"} <= values.keys():
            # A decoder that stands alone still sizes its cache by the encoder's depth.
            values["encoder_layers"] = values["decoder_layers"]
    config = config_class(**values | recipe)
    # These heads assume two logits: start and end, or in order and not.
    config.num_labels = 2 if spec.task in (Task.QUESTION_ANSWERING, Task.PRETRAINING) else LABEL_COUNT
    return config


def _changes(default: Any, kept: set[str], growth: int) -> dict[str, Any]:
    """Only the fields that differ from the default, so that the config derives the others afresh."""
    names = [name for name in compat.config_fields(type(default)) if name not in kept]
    fields: dict[str, Any] = {name: compat.config_value(default, name) for name in names}
    sizes, bites = _sizes(fields, growth), {name: rule for rule in _rules()["bites"] for name in rule["names"]}
    changes: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, PretrainedConfig):
            changes[name] = type(value)(**_changes(value, set(), growth))
        elif name in sizes:
            changes[name] = sizes[name]
        elif name in bites and value == bites[name]["neutral"]:
            changes[name] = bites[name]["value"]
    if fields.get("layer_types") and "num_hidden_layers" in changes:
        changes["layer_types"] = _every_kind(fields["layer_types"], changes["num_hidden_layers"])
    return changes | _token_ids(default, fields)


def _every_kind(layer_types: list[str], depth: int) -> list[str]:
    kinds = list(dict.fromkeys(layer_types))
    return [kinds[index % len(kinds)] for index in range(depth)]


def _token_ids(default: Any, fields: dict[str, Any]) -> dict[str, int]:
    """Brings special ids inside the small vocabulary, equal ones staying equal, and adds those that inputs need."""
    ids = {name: value for name, value in fields.items() if name.endswith("_token_id")}
    spare = (number for number in _SPARE_TOKEN_IDS if number not in ids.values())
    moved: dict[int, int] = {}
    changes = {}
    for name, value in ids.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, int) and first > _HIGHEST_KEPT_TOKEN_ID:
            changes[name] = moved[first] = moved[first] if first in moved else next(spare)
    if "pad_token_id" in ids and ids["pad_token_id"] is None:
        changes["pad_token_id"] = next(spare)
    if default.is_encoder_decoder and "pad_token_id" in ids and ids.get("decoder_start_token_id") is None:
        changes["decoder_start_token_id"] = changes.get("pad_token_id", ids["pad_token_id"])
    return changes


def _sizes(fields: dict[str, Any], growth: int) -> dict[str, int]:
    return {
        name: rule["value"] * (growth if rule.get("grows") else 1)
        for rule in _rules()["sizes"]
        if "beside" not in rule or fields.get(rule["beside"])
        for name in fields.keys() & rule["names"]
        if type(fields[name]) is int or (fields[name] is None and name in rule.get("fills", ()))
    }


@cache
def _rules() -> dict[str, Any]:
    return read_fixture("shrink.toml")
