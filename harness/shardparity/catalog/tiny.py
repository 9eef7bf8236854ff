"""The tiny config of a spec: from its class's default config, or from the user's own."""

import copy
from typing import Any

from transformers import CONFIG_MAPPING

from shardparity import compat
from shardparity.cases.spec import ModelSpec, Source, Task
from shardparity.catalog.configs import read_config
from shardparity.catalog.recipes import recipe_for
from shardparity.catalog.shrinking.growth import Growth
from shardparity.catalog.shrinking.shrinker import Shrinker, configs_within

LABEL_COUNT = 3


def full_size_config(spec: ModelSpec, config_class: Any) -> Any:
    if spec.source is Source.SHRUNK:
        return read_config(spec)
    return config_class(**copy.deepcopy(recipe_for(config_class.model_type, spec.class_name, spec.recipes).start))


def tiny_config(spec: ModelSpec, config_class: Any, growth: Growth | None = None, is_narrow: bool = False) -> Any:
    source = full_size_config(spec, config_class)
    values = Shrinker(spec, source, growth or Growth(), is_narrow).values()
    if spec.task is Task.CAUSAL_LM:
        if "is_decoder" in compat.constructor_arguments(source):
            values["is_decoder"] = True
        if {"encoder_layers", "decoder_layers"} <= values.keys():
            # A decoder that stands alone still sizes its cache by the encoder's depth.
            values["encoder_layers"] = values["decoder_layers"]
    config = compat.make_config(type(source), values)
    # These heads assume two logits: start and end, or in order and not.
    takes_two = spec.task in (Task.QUESTION_ANSWERING, Task.DOCUMENT_QUESTION_ANSWERING, Task.PRETRAINING)
    if "num_labels" not in values:
        config.num_labels = 2 if takes_two else LABEL_COUNT
    return config


def uses_a_recipe(spec: ModelSpec, config_class: Any) -> bool:
    return Shrinker(spec, full_size_config(spec, config_class), Growth()).uses_a_recipe


def with_experts(specs: list[ModelSpec]) -> list[ModelSpec]:
    """Those whose tiny config counts experts. One whose config cannot be made is left out."""

    def has_experts(spec: ModelSpec) -> bool:
        try:
            configs = configs_within(tiny_config(spec, CONFIG_MAPPING[spec.model_type]))
            fields = [field for config in configs for field in compat.constructor_arguments(config).items()]
        except Exception:
            return False
        return any(name.endswith("experts") and type(value) is int and value > 1 for name, value in fields)

    return list(filter(has_experts, specs))
