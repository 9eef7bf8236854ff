"""A checkpoint cut to its first layers. Files that hold only later ones are neither fetched nor opened."""

import contextlib
import copy
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig
from transformers.utils import cached_file

from shardparity import compat
from shardparity.catalog.shrinking.layers import DEPTHS
from shardparity.catalog.shrinking.rules import is_integers, is_kind
from shardparity.system.errors import UsageError

_INDEX = "model.safetensors.index.json"
_CONFIGS = ("config.json", "generation_config.json")
_STACKS = (*DEPTHS, "encoder_layers", "num_encoder_layers", "num_decoder_layers")
_NUMBERED = re.compile(r"(.+?)\.(\d+)\.")


def with_first_layers(config: Any, count: int) -> tuple[Any, set[int]]:
    """A copy in which no stack has more than `count` layers, and the depths of the stacks that were cut."""
    config, depths = copy.deepcopy(config), set[int]()
    fields = compat.constructor_arguments(config)
    # A tower that is read at given layers needs them all.
    is_tapped = any(
        is_kind(name, "taps") and is_integers(value) and max(value) >= count for name, value in fields.items()
    )
    own = {
        name: depth for name in _STACKS if type(depth := fields.get(name)) is int and depth > count and not is_tapped
    }
    for name, value in fields.items():
        if isinstance(value, PretrainedConfig):
            vars(config)[name], inner = with_first_layers(value, count)
            depths |= inner
        elif own and is_kind(name, "chosen_layers") and is_integers(value):
            vars(config)[name] = [layer for layer in value if layer < count]
        elif isinstance(value, list | tuple) and len(value) in own.values():
            vars(config)[name] = value[:count]
    vars(config).update(dict.fromkeys(own, count))
    return config, depths | set(own.values())


@contextlib.contextmanager
def files_of_first_layers(location: str, count: int, depths: set[int]) -> Iterator[str]:
    """Where to load from. One file is read in part, so only a checkpoint in several needs a folder made for it."""
    index = cached_file(location, _INDEX, _raise_exceptions_for_missing_entries=False)
    if index is None:
        yield location
        return
    document = json.loads(Path(index).read_bytes())
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not (
        isinstance(files, dict) and all(isinstance(file, str) and Path(file).name == file for file in files.values())
    ):
        raise UsageError(f"the {_INDEX} of {location} does not map weights to files beside it; save the model again")
    later = _in_later_layers(files, count, depths)
    kept = {name: file for name, file in files.items() if name not in later}
    with tempfile.TemporaryDirectory(prefix="shardparity-") as folder:
        beside = (file for file in _CONFIGS if cached_file(location, file, _raise_exceptions_for_missing_entries=False))
        for file in {*kept.values(), *beside}:
            Path(folder, file).symlink_to(Path(cached_file(location, file)).resolve())
        Path(folder, _INDEX).write_text(json.dumps({"metadata": document.get("metadata", {}), "weight_map": kept}))
        yield folder


def _in_later_layers(names: Iterable[str], count: int, depths: set[int]) -> set[str]:
    stacks: dict[str, dict[str, int]] = defaultdict(dict)
    for name in names:
        if match := _NUMBERED.match(name):
            stacks[match[1]][name] = int(match[2])
    # A checkpoint may have one layer more than its config says, for predicting further tokens.
    cut = (stack for stack in stacks.values() if {max(stack.values()), max(stack.values()) + 1} & depths)
    return {name for stack in cut for name, layer in stack.items() if layer >= count}
