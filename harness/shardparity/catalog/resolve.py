"""Decides what a MODEL argument means."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardparity import compat
from shardparity.cases.spec import ModelSpec, Reading, Source, Task
from shardparity.catalog import classes
from shardparity.catalog.checkpoints import require_files
from shardparity.catalog.configs import with_class
from shardparity.catalog.custom import function_reading
from shardparity.config.settings import Settings
from shardparity.system.errors import UsageError, nearest

_FUNCTION = re.compile(r"[\w.]+:[\w.]+")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The hub still answers to its oldest ids, such as t5-small. A plain word is more likely a typo, and is not sent there.
_OWNERLESS_HUB_ID = re.compile(r"[a-z][a-z\d.]*[-\d][a-zA-Z\d.-]*")


def resolve(model: str, class_name: str | None = None, settings: Settings | None = None) -> Reading:
    """A model type or class wins over a folder of the same name, which `./name` selects."""
    path = Path(model).expanduser()
    if tiny := _tiny_reading(model):
        if class_name:
            raise UsageError(f"--class goes with a hub id or a folder; for a tiny model, run: check {class_name}")
        shadowed = f" (write ./{model} for the folder)" if path.is_dir() else ""
        return Reading(tiny.description + shadowed, tiny.specs)
    if (model and path.is_dir()) or (path.is_file() and settings and settings.shrink):
        return checkpoint_reading(str(path), class_name, settings)
    if path.is_file():
        raise UsageError(f"{model} is a file; give the folder that holds it and the weights, or add --shrink")
    if _FUNCTION.fullmatch(model):
        if class_name:
            raise UsageError("--class goes with a hub id or a folder; a function builds its own class, so drop it")
        return function_reading(model)
    if _HUB_ID.fullmatch(model):
        return checkpoint_reading(model, class_name, settings)
    if _OWNERLESS_HUB_ID.fullmatch(model) and not _nearest_name(model, cutoff=0.85):
        return checkpoint_reading(model, class_name, settings)
    raise UsageError(f"unknown model '{model}'; {_advice(model)}")


def checkpoint_reading(location: str, class_name: str | None, settings: Settings | None = None) -> Reading:
    settings, path = settings or Settings(), Path(location)
    source = Source.SHRUNK if settings.shrink else Source.FOLDER if path.is_dir() else Source.HUB
    if path.is_dir():
        require_files(path, needs_weights=not settings.shrink)
    spec = ModelSpec("", "", Task.BASE, source, path.as_posix() if path.exists() else location)
    trust: dict[str, Any] = {"runs_remote_code": settings.trust_remote_code, "reads_pickles": settings.trust_pickles}
    spec = with_class(replace(spec, layers=settings.layers, **trust), class_name)
    kind = "a folder" if path.is_dir() else "a config file" if path.is_file() else "a hub id"
    weights = f"the real weights of its first {spec.layers} layers" if spec.layers else "its real weights"
    form = ", shrunk from its config, with seeded weights" if settings.shrink else f" with {weights}"
    return Reading(f"{kind}: {spec.class_name}{form}", (spec,))


def all_specs() -> list[ModelSpec]:
    return [spec for specs in classes.specs_by_type().values() for spec in specs]


def _tiny_reading(model: str) -> Reading | None:
    if specs := classes.specs_by_type().get(model):
        count = f"{len(specs)} classes" if len(specs) > 1 else specs[0].class_name
        return Reading(f"a model type: {count}, tiny, with seeded weights", specs)
    if spec := classes.find_class(model):
        return Reading("a class name: tiny, with seeded weights", (spec,))
    return None


def _nearest_name(model: str, cutoff: float) -> str | None:
    return nearest(model, [*classes.specs_by_type(), *classes.specs_by_class()], cutoff)


def _advice(model: str) -> str:
    if "/" in model:
        return "there is no such folder, so check the path"
    if match := _nearest_name(model, cutoff=0.75):
        return f"did you mean '{match}'?"
    return (
        f"give a type or class of transformers {compat.transformers_version()} (see `shardparity list --all`), "
        "a hub id as owner/name, a folder, or module:function"
    )
