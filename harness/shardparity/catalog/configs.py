"""Reads a user's config, and finds the class that it is for. Remote code runs only where it was asked for."""

import dataclasses
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from shardparity.cases.spec import ModelSpec, Task
from shardparity.catalog import classes
from shardparity.catalog.hub import hub_failure, require_one_of
from shardparity.system.errors import UsageError, nearest, one_line
from shardparity.system.files import encoding_of_file

_REMOTE_TASKS = {
    "AutoModelForImageTextToText": Task.IMAGE_TEXT_TO_TEXT,
    "AutoModelForCausalLM": Task.CAUSAL_LM,
    "AutoModelForSeq2SeqLM": Task.SEQ2SEQ_LM,
    "AutoModelForMaskedLM": Task.MASKED_LM,
    "AutoModelForSequenceClassification": Task.SEQUENCE_CLASSIFICATION,
    "AutoModelForTokenClassification": Task.TOKEN_CLASSIFICATION,
    "AutoModelForImageClassification": Task.IMAGE_CLASSIFICATION,
}


def read_config(spec: ModelSpec) -> Any:
    location = spec.location
    try:
        return AutoConfig.from_pretrained(location, trust_remote_code=spec.runs_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{location} needs its own remote code, which is not run unasked; read it, then add --trust-remote-code"
            ) from None
        if not Path(location).exists() and (cause := hub_failure(location, "the config", error)):
            raise UsageError(cause) from None
        if not Path(location).exists():
            require_one_of(location, ["config.json"], "a config")
        file = Path(location, "config.json") if Path(location).is_dir() else Path(location)
        if "valid JSON" in str(error) and file.is_file() and encoding_of_file(file) != "utf-8":
            raise UsageError(
                f"{file} begins with a byte-order mark, which transformers does not read; save it as UTF-8 without one"
            ) from None
        raise UsageError(
            f"cannot read the config.json of {location}: {one_line(error, 160)}; mend it, or upgrade transformers"
        ) from None


def with_class(spec: ModelSpec, class_name: str | None) -> ModelSpec:
    """Reads the config alone, so that a wrong name is refused before any weights move."""
    config = read_config(spec)
    remote = _remote_classes(spec, config)
    own = [ModelSpec(name, config.model_type, task) for name, (task, _) in remote.items()]
    suitable = {each.class_name: each for each in own or classes.specs_by_type().get(config.model_type, ())}
    found = _named_class(class_name, config, spec, suitable) if class_name else _own_class(config, spec, suitable)
    return dataclasses.replace(spec, class_name=found.class_name, model_type=config.model_type, task=found.task)


def class_of(spec: ModelSpec) -> Any:
    remote = _remote_classes(spec, read_config(spec)) if spec.runs_remote_code and spec.location else {}
    if spec.class_name not in remote:
        return classes.load_class(spec.class_name)
    folder = Path(spec.location).parent if Path(spec.location).is_file() else spec.location
    return get_class_from_dynamic_module(remote[spec.class_name][1], folder)


def _remote_classes(spec: ModelSpec, config: Any) -> dict[str, tuple[Task, str]]:
    named = (getattr(config, "auto_map", None) or {}) if spec.runs_remote_code else {}
    models = {auto: path for auto, path in named.items() if auto.startswith("AutoModel") and isinstance(path, str)}
    by_task = sorted(models, key=lambda auto: auto in _REMOTE_TASKS)
    return {models[auto].rpartition(".")[2]: (_REMOTE_TASKS.get(auto, Task.BASE), models[auto]) for auto in by_task}


def _named_class(class_name: str, config: Any, spec: ModelSpec, suitable: dict[str, ModelSpec]) -> ModelSpec:
    found = suitable.get(class_name) or classes.find_class(class_name)
    if found and found.model_type == config.model_type:
        return found
    match = nearest(class_name, suitable, cutoff=0.5)
    advice = f"did you mean '{match}'?" if match else f"use one of: {', '.join(suitable)}"
    raise UsageError(
        f"{spec.location} is a {config.model_type} checkpoint, and {class_name} is no class of it; {advice}"
    )


def _own_class(config: Any, spec: ModelSpec, suitable: dict[str, ModelSpec]) -> ModelSpec:
    for name in config.architectures or ():
        if found := suitable.get(name) or classes.find_class(name):
            return found
    for found in suitable.values():
        if found.task is Task.BASE:
            return found
    raise UsageError(f"the config of {spec.location} names no class of transformers; name one with --class")
