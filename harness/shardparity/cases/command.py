"""The shell command that repeats one case, however its settings were given."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardparity.cases.case import Case, as_json
from shardparity.cases.spec import Source
from shardparity.config.flags import COMMON_FLAGS
from shardparity.config.functions import Handed
from shardparity.config.loading import finds_a_config
from shardparity.config.plan import AXES, compact
from shardparity.config.settings import Settings
from shardparity.system.importing import is_on_the_path, registering_modules

# Every other setting is repeated, so that a new one cannot be forgotten.
_OF_THE_CASE = {"plan", "options", "training", "checks", "dtype", "seed", "shrink", "layers"}
_OF_THE_RUN = {"models", "profile", "pretrained", "shard", "durations", "out", "resume", "failed_in"}
_OF_THE_OUTPUT = {"hardware", "traces", "repro", "diagnosis", "cover"}
_FLAGS = {flag.name: flag for flag in COMMON_FLAGS}


def command_for(case: Case, checks: Iterable[str] = ()) -> str:
    """Empty where a part of the case was handed over in Python, and has no name that a command could give."""
    settings, spec, registering = case.settings, case.spec, registering_modules()
    is_handed = any(isinstance(name, Handed) for name in settings.training.functions)
    if settings.objects.parallelizer or spec.location in settings.objects.models or is_handed:
        return ""
    if not all(_is_importable(name, file) for name, file in registering.items()):
        return ""
    flags: list[tuple[str, Any]] = [("class", spec.class_name)] if spec.has_a_config else []
    flags += [("layers", spec.layers)] if spec.layers else []
    for axis, degree in (case.plan.degrees or {"pp": 1}).items():
        flags.append((axis, degree) if axis in AXES else ("axis", f"{axis}={degree}"))
    flags += [(name, compact(value)) for name, value in case.plan.options.items()]
    flags += [("option", f"{name}={as_json(value)}") for name, value in case.options.items()]
    flags += [("training", f"{name}={as_json(value)}") for name, value in _training(case).items()]
    flags += [("checks", ",".join(checks) or case.check), ("dtype", settings.dtype), ("seed", settings.seed)]
    imports = tuple(dict.fromkeys((*settings.imports, *registering)))
    flags += _other_flags(settings.model_copy(update={"imports": imports}))
    flags += [("shrink", True)] * (spec.source is Source.SHRUNK)
    # A run applies these to the models that they fit, and `check` refuses them with any other.
    inherited = _inherited(settings)
    flags += [("set", "shrink=false")] * (inherited.shrink and spec.source is not Source.SHRUNK)
    flags += [("set", "layers=null")] * bool(inherited.layers and not spec.layers)
    # Other flags add to these tables of a config, and take nothing out.
    flags += [("set", "options={}")] * bool(inherited.options.keys() - case.options.keys())
    flags += [("set", "plan={}")] * bool(inherited.plan.options.keys() - settings.plan.options.keys())
    if settings.config_file:
        flags.append(("config", settings.config_file.path))
    elif finds_a_config():
        flags.append(("no_config", True))

    # A bare name would be read as a model type, where there is one of that name.
    is_bare = spec.has_a_config and "/" not in spec.location and Path(spec.location).exists()
    words = ["shardparity", "check", "./" * is_bare + (spec.location or spec.class_name)]
    for name, value in flags:
        flag = "--" + name.replace("_", "-")
        words += [flag] if value is True else [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return shlex.join(words)


def _inherited(settings: Settings) -> Settings:
    """What the command has without a flag."""
    return settings.config_file.settings if settings.config_file else Settings()


def _training(case: Case) -> dict[str, Any]:
    """A flag may have put a config's setting back to its default."""
    undone = _inherited(case.settings).training.changes.keys() - case.settings.training.changes.keys()
    return case.settings.training.model_dump(mode="json", include=undone) | case.training_changes


def _other_flags(settings: Settings) -> list[tuple[str, Any]]:
    inherited, flags = _inherited(settings), list[tuple[str, Any]]()
    for name in (name for name in Settings.model_fields if name not in _OF_THE_CASE | _OF_THE_RUN | _OF_THE_OUTPUT):
        value, flag = getattr(settings, name), _FLAGS.get(name)
        if value == getattr(inherited, name):
            continue
        if flag and value is True:
            flags.append((name, True))
        elif flag and flag.metavar and value not in (None, ()):
            flags.append((name, compact(value)))
        else:
            # A recipe is laid over the shipped one key by key, so a key that was not given must stay so.
            written = settings.model_dump(mode="json", include={name}, exclude_unset=True, by_alias=True)
            flags.append(("set", f"{name}={as_json(written[name])}"))
    return flags


def _is_importable(name: str, file: str) -> bool:
    """A script or a test module is not, since importing it would run it, or needs pytest's path."""
    is_a_test = Path(file).name.startswith(("test_", "conftest"))
    return name != "__main__" and not is_a_test and is_on_the_path(name, file)
