"""Everything that differs between versions of transformers, or that leans on its private names."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import transformers
from torch import nn
from transformers import conversion_mapping
from transformers.utils import output_capturing

CACHE_NAMES = ("cache", "past_key_values")
_NO_ARGUMENTS = {"_out_features", "_out_indices", "out_features", "id2label", "label2id", "dtype", "torch_dtype"}


def cache_argument(model: nn.Module) -> str | None:
    """The name under which this model takes its key-value cache."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)


def constructor_arguments(config: Any) -> dict[str, Any]:
    """What a config's constructor takes, as opposed to what it derives, with this config's values."""
    kinds = [kind for kind in type(config).__mro__ if issubclass(kind, transformers.PretrainedConfig)]
    names = [field.name for field in dataclasses.fields(config)] if dataclasses.is_dataclass(config) else []
    names += [
        name
        for kind in kinds
        for name in inspect.signature(kind).parameters
        if hasattr(type(config), name) or name in vars(config)
    ]
    names += [name for name, value in vars(config).items() if isinstance(value, transformers.PretrainedConfig)]
    names += ["out_indices"] if "_out_indices" in vars(config) else []
    return {name: config_value(config, name) for name in names if name not in _NO_ARGUMENTS}


def further_attributes(config: Any, known: Mapping[str, Any]) -> dict[str, Any]:
    """What a config was given that its class does not declare."""
    declared = {*known, *vars(type(config)()), "quantization_config"}
    return {name: value for name, value in vars(config).items() if name not in declared and not name.startswith("_")}


def overrides_by_layer(config: Any) -> dict[int, dict[str, Any]]:
    is_mixed = getattr(config, "is_heterogeneous", False)
    return {int(layer): own for layer, own in config.to_dict()["per_layer_config"].items()} if is_mixed else {}


def config_value(config: Any, name: str) -> Any:
    """A field that some layers override raises when it is read as an attribute."""
    return vars(config)[name] if name in vars(config) else getattr(config, name, None)


def unsplit_config(config: Any) -> Any:
    """A copy without transformers' own note of a split, with which saving would wait for the other ranks."""
    plain = copy.deepcopy(config)
    vars(plain).pop("distributed_config", None)
    return plain


def attention_implementation(model: nn.Module) -> str | None:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def name_like(source: Any, loaded: Any) -> None:
    """Forgets the temporary folder that a model came through."""
    for module in loaded.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.name_or_path = module.config._name_or_path = source.name_or_path


def output_collector() -> Any:
    """The lists into which hooks are gathering hidden states and attentions for the running forward."""
    return output_capturing._active_collector.get()


def capture_outputs_like(subclass: type, plain_class: type) -> None:
    """transformers notes what a class can output in its constructor, under the exact class."""
    recordable = getattr(plain_class, "_can_record_outputs", None)
    dict.__setitem__(output_capturing._CAN_RECORD_REGISTRY, str(subclass), recordable)


def prepare_for_checkpoints() -> None:
    conversion_mapping.get_checkpoint_conversion_mapping("llama")


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def transformers_version() -> str:
    return version("transformers")
