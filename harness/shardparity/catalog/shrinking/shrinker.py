"""Takes a config and its sub-configs through the rules and their recipes."""

import copy
import json
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import getitem
from typing import Any

from transformers import AutoConfig, PretrainedConfig

from shardparity import compat
from shardparity.cases.spec import ModelSpec, Source
from shardparity.catalog.recipes import overlaid, recipe_for
from shardparity.catalog.shrinking.apart import Apart, Types
from shardparity.catalog.shrinking.growth import Growth
from shardparity.catalog.shrinking.layers import layer_changes
from shardparity.catalog.shrinking.rotary import rotary_changes
from shardparity.catalog.shrinking.rules import Fields, is_integers, is_kind, matches, rules
from shardparity.catalog.shrinking.widths import Widths
from shardparity.config.recipe import Recipe

_HIGHEST_KEPT = 100
_NEEDED = ("pad_token_id", "image_token_id", "image_token_index", "video_token_index", "audio_token_id")
_SPARE = range(6, _HIGHEST_KEPT)


class Shrinker:
    def __init__(self, spec: ModelSpec, source: Any, growth: Growth, is_narrow: bool = False) -> None:
        self._spec, self._source, self._growth, self._is_narrow = spec, source, growth, is_narrow
        # A user's config gains no feature, where a class's default one gains all that it can.
        self._is_faithful = spec.source is Source.SHRUNK
        self._recipe = recipe_for(source.model_type, spec.class_name, spec.recipes)
        configs, types = zip(*_with_types(source), strict=True)
        every = [_fields(config) for config in configs]
        recipes = [self._recipe, *(self._recipe_of(config) for config in configs[1:])]
        width = next((recipe.width for recipe in recipes if recipe.width), None)
        may_widen = not any(recipe.config or recipe.inputs or recipe.keep for recipe in recipes)
        self._widths = Widths(list(map(self._apart, configs, every, types)), growth, width, may_widen)
        self._tokens = TokenIds(every)
        self.uses_a_recipe = any(recipe.model_fields_set for recipe in recipes)

    def values(self) -> Fields:
        return self._values(self._source, self._recipe, {}, (), ())

    def _values(self, source: Any, recipe: Recipe, from_parent: Fields, kept: tuple[str, ...], outer: Types) -> Fields:
        """Only what differs from the class's default, so that the config derives the rest afresh."""
        given, kept = overlaid(self._given(recipe), from_parent), (*kept, *recipe.keep)
        fields, default = _fields(source), _default_fields(type(source))
        given = self._without_features(source, fields, given) if self._is_faithful else given
        parts = {name: value for name, value in fields.items() if isinstance(value, PretrainedConfig)}
        for_parts = {name: given.pop(name) for name in parts.keys() & given.keys() if "model_type" not in given[name]}

        apart = self._apart(source, fields, (source.model_type, *outer))
        changes = self._widths.changes(apart) | apart.rates() | self._bites(fields)
        changes |= _limits(fields) if self._is_faithful else {}
        changes |= {name: value for name, value in rules()["constants"].items() if fields.get(name)}
        changes = {name: value for name, value in changes.items() if not matches(name, kept)} | given
        changes |= {name: each for name, each in layer_changes(fields, changes).items() if not matches(name, kept)}
        changes |= self._tokens.changes(fields, bool(getattr(source, "is_encoder_decoder", False)))
        changes |= rotary_changes(source, fields | changes | given, self._is_faithful)
        changes |= self._by_layer(source, fields, changes, apart.types)
        for name, part in parts.items():
            if name not in given:
                within = tuple(each.removeprefix(f"{name}.") for each in kept if each.startswith(f"{name}."))
                part = _stand_in(part)
                values = self._values(part, self._recipe_of(part), for_parts.get(name, {}), within, apart.types)
                changes[name] = type(part)(**values)
        own = {name: value for name, value in fields.items() if name not in default or not _same(value, default[name])}
        own |= compat.further_attributes(source, fields) if default else {}
        return overlaid(
            copy.deepcopy({name: each for name, each in own.items() if name not in changes}) | changes, given
        )

    def _apart(self, config: Any, fields: Fields, types: Types) -> Apart:
        """A checkpoint may state a head size that its config's class does not declare."""
        stated = {"head_dim": size} if self._is_faithful and (size := vars(config).get("head_dim")) else {}
        return Apart(stated | fields, types, self._is_faithful)

    def _by_layer(self, source: Any, fields: Fields, changes: Fields, types: Types) -> Fields:
        """Each layer overrides what the first layer of its type did."""
        overrides, before = compat.overrides_by_layer(source), fields.get("layer_types")
        if not (overrides and before):
            return {}
        every = {}
        for layer, kind in enumerate(changes.get("layer_types") or before):
            own = overrides.get(before.index(kind), {}) if kind in before else {}
            small = fields | own | self._widths.changes(self._apart(source, fields | own, types))
            # Heads that were wider stay so.
            wider = (
                {"head_dim": 2 * small["head_dim"]} if own.get("head_dim", 0) > (fields.get("head_dim") or 0) else {}
            )
            # So do fewer key-value heads.
            name = "num_key_value_heads"
            is_level = 1 < own.get(name, 0) < (fields.get(name) or 0) and small[name] == changes.get(name)
            fewer = {name: small[name] // 2} if is_level else {}
            every[layer] = {name: small[name] for name in own} | wider | fewer
        return {"per_layer_config": every}

    def _without_features(self, source: Any, fields: Fields, given: Fields) -> Fields:
        """A shipped recipe may switch features on, which is for the user's config and recipe to do."""
        tables = json.loads(self._spec.recipes or "{}")
        own = {
            name for key in (source.model_type, self._spec.class_name) for name in tables.get(key, {}).get("config", ())
        }
        return {
            name: value
            for name, value in given.items()
            if name in own or (_is_size(value) and fields.get(name, 1) is not None)
        }

    def _recipe_of(self, config: Any) -> Recipe:
        return recipe_for(config.model_type, "", self._spec.recipes)

    def _given(self, recipe: Recipe) -> Fields:
        given: Fields = copy.deepcopy(recipe.config | (recipe.narrow if self._is_narrow else {}))
        for path in recipe.grows:
            *tables, name = path.split(".")
            owner = reduce(getitem, tables, given)
            owner[name] = [size * self._growth.width for size in owner[name]]
        return given

    def _bites(self, fields: Fields) -> Fields:
        return {
            name: rule["value"]
            for rule in rules()["bites"]
            if isinstance(rule["neutral"], float) or not self._is_faithful
            for name in fields.keys() & rule["names"]
            if _same(fields[name], rule["neutral"])
        }


def _limits(fields: Fields) -> Fields:
    numbers = {name for name, value in fields.items() if type(value) in (int, float)}
    limits = {name: min(fields[name], most) for name, most in rules()["limits"].items() if name in numbers}
    limits = {name: type(fields[name])(value) for name, value in limits.items()}
    if 0 < (fields.get("topk_group") or 0) < (fields.get("n_group") or 0):
        # One of the two groups is open to a token, and has more experts than the token takes.
        limits["topk_group"] = 1
    return limits


def configs_within(config: Any) -> Iterator[Any]:
    return (each for each, _ in _with_types(config))


def _with_types(config: Any, outer: Types = ()) -> Iterator[tuple[Any, Types]]:
    types = config.model_type, *outer
    yield config, types
    for value in _fields(config).values():
        if isinstance(value, PretrainedConfig):
            yield from _with_types(_stand_in(value), types)


def _fields(config: Any) -> Fields:
    return compat.constructor_arguments(config)


def _default_fields(config_class: Any) -> Fields:
    try:
        return _fields(config_class())
    except Exception:
        return {}


def _is_size(value: Any) -> bool:
    return type(value) in (int, dict) or is_integers(value)


def _same(value: Any, other: Any) -> bool:
    return not isinstance(value, PretrainedConfig) and bool(value == other)


def _stand_in(config: Any) -> Any:
    """A timm backbone has no config to shrink, and needs a package that few have."""
    if config.model_type != "timm_backbone":
        return config
    return AutoConfig.for_model("resnet", out_indices=list(config.out_indices or [4]))


class TokenIds:
    """Brings special ids inside the small vocabulary. Equal ones stay equal, in every sub-config."""

    def __init__(self, configs: Iterable[Fields]) -> None:
        taken = [value for fields in configs for name, value in fields.items() if is_kind(name, "token_ids")]
        self._spare = (number for number in _SPARE if number not in taken)
        self._moved: dict[int | str, int] = {}

    def changes(self, fields: Fields, is_encoder_decoder: bool) -> Fields:
        """Adds the ids that inputs need, too."""
        ids = {name: value for name, value in fields.items() if is_kind(name, "token_ids")}
        changes: Fields = {}
        for name, value in ids.items():
            if is_integers(value) and name.endswith("s"):
                changes[name] = [self._move(each) for each in value]
            elif type(first := value[0] if is_integers(value) else value) is int and first > _HIGHEST_KEPT:
                changes[name] = self._move(first)
        changes |= {name: self._move(name.partition("_")[0]) for name in _NEEDED if name in ids and ids[name] is None}
        if is_encoder_decoder and "pad_token_id" in ids and ids.get("decoder_start_token_id") is None:
            changes["decoder_start_token_id"] = changes.get("pad_token_id", ids["pad_token_id"])
        return changes

    def _move(self, token: int | str) -> int:
        if isinstance(token, int) and token <= _HIGHEST_KEPT:
            return token
        if token not in self._moved:
            self._moved[token] = next(self._spare)
        return self._moved[token]
