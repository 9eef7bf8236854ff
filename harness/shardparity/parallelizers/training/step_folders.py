"""A folder of checkpoints: one `step-N` for each. Its `progress.json` is written last, and marks it complete."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from shardparity.system.errors import UsageError
from shardparity.system.files import write_atomically, writing

SCHEMA = 2
SHARDS = "shards"
_PROGRESS = "progress.json"
_STEP = re.compile(r"step-\d+")


class _Progress(BaseModel, strict=True):
    steps: int
    clean_steps: int
    loss_scale: float
    optimizer: str


def begin(place: Path) -> None:
    """A later step would be loaded in place of this one, and is not ours to remove."""
    kept = _kept(place.parent)
    if kept and _step_of(kept[-1]) >= _step_of(place):
        raise UsageError(f"{kept[-1]} is from another run; remove it, or save {place.name} in another folder")
    shutil.rmtree(place / SHARDS, ignore_errors=True)
    with writing(place, "choose another folder"):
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
    try:
        _Progress.model_validate(progress)
    except ValidationError as error:
        wrong = error.errors()[0]["loc"][0]
        raise UsageError(
            f"{found[-1] / _PROGRESS} is damaged: it has no valid '{wrong}'; load an earlier step"
        ) from None
    return found[-1], progress
