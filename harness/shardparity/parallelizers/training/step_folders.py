"""A folder of checkpoints: one `step-N` for each. Its `progress.json` is written last, and marks it complete."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardparity.core.errors import UsageError
from shardparity.core.files import write_atomically

SCHEMA = 2
SHARDS = "shards"
_PROGRESS = "progress.json"
_FIELDS = {"steps": (int,), "clean_steps": (int,), "loss_scale": (int, float), "optimizer": (str,)}
_STEP = re.compile(r"step-\d+")


def begin(place: Path) -> None:
    """A later step would be loaded in place of this one, and is not ours to remove."""
    kept = _kept(place.parent)
    if kept and _step_of(kept[-1]) >= _step_of(place):
        raise UsageError(f"{kept[-1]} is from another run; remove it, or save {place.name} in another folder")
    shutil.rmtree(place / SHARDS, ignore_errors=True)
    place.mkdir(parents=True, exist_ok=True)


def complete(place: Path, progress: Mapping[str, Any], keep: int) -> None:
    write_atomically(place / _PROGRESS, json.dumps({"schema": SCHEMA, **progress}).encode())
    for old in _kept(place.parent)[:-keep]:
        (old / _PROGRESS).unlink()
        shutil.rmtree(old)


def _step_of(place: Path) -> int:
    return int(place.name.removeprefix("step-"))


def _kept(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("step-*") if _STEP.fullmatch(path.name) and (path / _PROGRESS).is_file())
    return sorted(found, key=_step_of)


def find_latest(folder: Path) -> tuple[Path, dict[str, Any]]:
    found = [folder] if (folder / _PROGRESS).is_file() else _kept(folder)
    if not found:
        raise UsageError(f"{folder} holds no checkpoint; give the folder that save() was given, or a step-N in it")
    try:
        progress = json.loads((found[-1] / _PROGRESS).read_bytes())
        schema = progress["schema"]
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{found[-1] / _PROGRESS} is damaged; load an earlier step") from None
    if schema == 1:
        raise UsageError(
            f"{found[-1]} is a checkpoint of schema 1, whose files are pickles and are not read; "
            "convert it as CHANGELOG.md says"
        )
    if schema != SCHEMA:
        raise UsageError(f"{found[-1]} is a checkpoint of schema {schema}; upgrade shardparity to load it")
    if wrong := [name for name, kinds in _FIELDS.items() if type(progress.get(name)) not in kinds]:
        raise UsageError(f"{found[-1] / _PROGRESS} is damaged: it has no valid '{wrong[0]}'; load an earlier step")
    return found[-1], progress
