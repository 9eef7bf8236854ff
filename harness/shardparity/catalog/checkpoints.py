"""Real checkpoints, by hub id or folder."""

import contextlib
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils import cached_file

from shardparity import compat
from shardparity.cases.spec import ModelSpec
from shardparity.catalog.configs import class_of, read_config
from shardparity.catalog.first_layers import files_of_first_layers, with_first_layers
from shardparity.catalog.hub import hub_failure, require_one_of
from shardparity.system.errors import UsageError, one_line, some_of
from shardparity.tensors.mapping import map_weights

_SAFE_FILES = ("model.safetensors", "model.safetensors.index.json")
WEIGHT_FILES = (*_SAFE_FILES, "pytorch_model.bin", "pytorch_model.bin.index.json")


def checkpoint_config(spec: ModelSpec) -> Any:
    config = read_config(spec)
    return with_first_layers(config, spec.layers)[0] if spec.layers else config


def load_checkpoint(spec: ModelSpec, attention: str | None, folder: Path | None = None) -> tuple[Any, list[str]]:
    """The model in float32, mapped from `folder`, and the names of the weights that the checkpoint did not supply."""
    options: dict[str, Any] = {"attn_implementation": attention} if attention else {}
    if not attention and compat.attention_of(read_config(spec)) not in (None, "eager", "sdpa"):
        # A config may name a Hub kernel, or flash attention, for which transformers fetches one.
        options["attn_implementation"] = None
    files: contextlib.AbstractContextManager[str] = contextlib.nullcontext(spec.location)
    if spec.layers:
        options["config"], depths = with_first_layers(read_config(spec), spec.layers)
        files = files_of_first_layers(spec.location, spec.layers, depths)
    options |= {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    # Even of a pickle that is trusted, nothing but tensors may be read.
    options |= {"weights_only": True}
    options |= {"trust_remote_code": True} if spec.runs_remote_code else {}
    is_remote = not Path(spec.location).exists()
    if is_remote:
        named = getattr(read_config(spec), "transformers_weights", None)
        require_one_of(spec.location, [named] if named else WEIGHT_FILES, "the weights")
    try:
        if not spec.reads_pickles:
            _require_safetensors(spec)
        with files as location:
            model, report = class_of(spec).from_pretrained(location, **options)
            map_weights(model, folder)
    except pickle.UnpicklingError:
        raise UsageError(
            f"the weights file of {spec.location} holds no tensors, or more than tensors; "
            "fetch it whole (git lfs pull), or save it again"
        ) from None
    except (OSError, EOFError, RuntimeError, SafetensorError, json.JSONDecodeError) as error:
        raise UsageError(
            (hub_failure(spec.location, "the weights", error) if is_remote else None)
            or f"cannot load the weights of {spec.location}: {one_line(error, 200)}; download or save them again"
        ) from None
    if misshapen := sorted(name for name, *_ in report["mismatched_keys"]):
        raise UsageError(
            f"in {spec.location}, {some_of(misshapen)} do not have the shapes that config.json gives "
            f"{spec.class_name}; mend the config, or name another --class"
        )
    missing = sorted(report["missing_keys"])
    if {name for name, _ in model.named_parameters()} <= set(missing):
        raise UsageError(f"{spec.location} holds no weights of {spec.class_name}; name its class with --class")
    return model, missing


def _require_safetensors(spec: ModelSpec) -> None:
    """A config or an index may name a pickle too."""
    lenient = dict.fromkeys(("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"), False)
    named = getattr(read_config(spec), "transformers_weights", None)
    found = {name: cached_file(spec.location, name, **lenient) for name in ([named] if named else _SAFE_FILES)}
    names = [name for name, path in found.items() if path]
    for path in (path for name, path in found.items() if path and name.endswith(".json")):
        document = json.loads(Path(path).read_bytes())
        files = document.get("weight_map") if isinstance(document, dict) else None
        names += map(str, files.values()) if isinstance(files, dict) else ()
    if not names or not all(name.endswith((".safetensors", ".safetensors.index.json")) for name in names):
        raise UsageError(
            f"{spec.location} did not supply its weights as safetensors, and a pickle such as pytorch_model.bin "
            "is not read unasked; add --trust-pickles if it has one that you trust, or else --shrink"
        )


def require_files(folder: Path, needs_weights: bool) -> None:
    if not (folder / "config.json").is_file():
        raise UsageError(f"the folder {folder} has no config.json; give a folder written by save_pretrained")
    if needs_weights and not any((folder / name).is_file() for name in WEIGHT_FILES):
        raise UsageError(
            f"the folder {folder} has no weights ({WEIGHT_FILES[0]}); write them with save_pretrained, "
            "or add --shrink to test a tiny model like it"
        )
