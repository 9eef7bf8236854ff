"""Real checkpoints, by hub id or folder. Remote code never runs."""

import dataclasses
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig

from shardparity.catalog import classes
from shardparity.core.errors import UsageError, nearest, one_line, some_of
from shardparity.core.spec import ModelSpec, Source, Task

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def checkpoint_spec(location: str, class_name: str | None) -> ModelSpec:
    """Reads the config alone, so that a wrong name is refused before any weights move."""
    source = Source.FOLDER if Path(location).is_dir() else Source.HUB
    if source is Source.FOLDER:
        location = Path(location).as_posix()
        _require_files(Path(location))
    config = read_config(location, source)
    spec = _named_class(class_name, config, location) if class_name else _own_class(config, location)
    return dataclasses.replace(spec, model_type=config.model_type, source=source, location=location)


def load_checkpoint(spec: ModelSpec, attention: str | None) -> tuple[Any, list[str]]:
    """The model in float32, and the names of the weights that the checkpoint did not supply."""
    options = {"attn_implementation": attention} if attention else {}
    try:
        model, report = classes.load_class(spec.class_name).from_pretrained(
            spec.location, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    except pickle.UnpicklingError:
        raise UsageError(
            f"the weights file of {spec.location} holds no tensors; fetch it whole (git lfs pull), or save it again"
        ) from None
    except (OSError, EOFError, RuntimeError, SafetensorError, json.JSONDecodeError) as error:
        raise UsageError(
            f"cannot load the weights of {spec.location}: {one_line(error, 200)}; download or save them again"
        ) from None
    if misshapen := sorted(name for name, *_ in report["mismatched_keys"]):
        raise UsageError(
            f"in {spec.location}, {some_of(misshapen)} do not have the shapes that config.json gives "
            f"{spec.class_name}; mend the config, or name another --class"
        )
    missing = sorted(report["missing_keys"])
    if {name for name, _ in model.named_parameters()} <= set(missing):
        raise UsageError(f"{spec.location} holds no weights of {spec.class_name}; name its class with --class")
    for weight in model.parameters():
        # Weights may be mapped from the file, where their alignment can change the last bit of a product.
        weight.data = weight.data.clone()
    return model, missing


def _require_files(folder: Path) -> None:
    if not (folder / "config.json").is_file():
        raise UsageError(f"the folder {folder} has no config.json; give a folder written by save_pretrained")
    if not any((folder / name).is_file() for name in WEIGHT_FILES):
        raise UsageError(
            f"the folder {folder} has no weights ({WEIGHT_FILES[0]}); write them with save_pretrained, "
            "or name the model type to test a tiny model"
        )


def read_config(location: str, source: Source) -> Any:
    try:
        return AutoConfig.from_pretrained(location, trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{location} needs its own remote code, which is never run; build it in a module:function instead"
            ) from None
        if source is Source.HUB and isinstance(error, OSError):
            raise UsageError(
                f"unknown model '{location}': it is not a folder, and the hub did not supply it; "
                "check the spelling, your login and the network"
            ) from None
        raise UsageError(
            f"cannot read the config.json of {location}: {one_line(error, 160)}; mend it, or upgrade transformers"
        ) from None


def _named_class(class_name: str, config: Any, location: str) -> ModelSpec:
    suitable = {spec.class_name: spec for spec in classes.specs_by_type().get(config.model_type, ())}
    spec = suitable.get(class_name) or classes.find_class(class_name)
    if spec and spec.model_type == config.model_type:
        return spec
    match = nearest(class_name, suitable, cutoff=0.5)
    advice = f"did you mean '{match}'?" if match else f"use one of: {', '.join(suitable)}"
    raise UsageError(f"{location} is a {config.model_type} checkpoint, and {class_name} is no class of it; {advice}")


def _own_class(config: Any, location: str) -> ModelSpec:
    for name in config.architectures or ():
        if spec := classes.find_class(name):
            return spec
    for spec in classes.specs_by_type().get(config.model_type, ()):
        if spec.task is Task.BASE:
            return spec
    raise UsageError(f"the config of {location} names no class of transformers; name one with --class")
