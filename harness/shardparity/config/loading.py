"""Finds and reads the config file, and lays the flags over it."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardparity.config.base import FLAGS, tidy_keys
from shardparity.config.plan import Plan
from shardparity.config.settings import ConfigFile, Settings
from shardparity.config.yaml_text import parse_yaml
from shardparity.system.errors import UsageError
from shardparity.system.files import decode_text, read_bytes, read_toml_text, require_shallow, too_deep

OWN_FILES = ("shardparity.toml", "shardparity.yaml", "shardparity.yml")
MAX_BYTES = 2**20


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """`flags` maps each flag's name to its value, or to None where it was not given."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    if given.pop("no_config", False):
        if "config" in given:
            raise UsageError("--config names a file, and --no-config reads none; give one of them")
        path = None
    else:
        path = Path(given.pop("config")) if "config" in given else _discover()
    settings = Settings()
    if path:
        settings = Settings.parse(_read(path), str(path), {"folder": path.parent})
    keys = Settings.parse(_assignments(given.pop("set", []), "--set", "extra_outputs=false"), "--set")
    with_keys = settings.model_copy(update={name: getattr(keys, name) for name in keys.model_fields_set})
    return _overlay(with_keys, given).loaded_from(ConfigFile(str(path), settings) if path else None)


def finds_a_config() -> bool:
    try:
        return _discover() is not None
    except UsageError:
        return True


def _overlay(settings: Settings, flags: dict[str, Any]) -> Settings:
    plan = {name: flags.pop(name) for name in (*Plan.model_fields, "cp") if name in flags}
    if flags.pop("no_diagnosis", False):
        flags["diagnosis"] = False
    if "axis" in flags:
        plan["axes"] = _assignments(flags.pop("axis"), "--axis", "cp=2")
    options = settings.options | _assignments(flags.pop("option", []), "--option", "microbatches=4")
    if "training" in flags:
        given = tidy_keys(_assignments(flags["training"], "--training", "steps=5"))
        flags["training"] = settings.training.model_dump(exclude_unset=True) | given
    if "inference" in plan:
        plan["inference"] = _assignments(plan["inference"], "--inference", "microbatches=1", as_json=False)
    # Degrees on the command line are the whole mesh, so that `--tp 2` means the same in every folder.
    overlaid = settings.plan.overlaid(Plan.parse(plan, FLAGS), FLAGS)

    parsed = Settings.parse(flags | {"plan": overlaid, "options": options}, FLAGS)
    changes = {name: getattr(parsed, name) for name in parsed.model_fields_set}
    if "profile" in flags and "models" not in flags:
        changes["models"] = ()
    if "models" in flags and "profile" not in flags:
        changes["profile"] = parsed.profile
    return settings.model_copy(update=changes)


def _assignments(words: list[str], flag: str, example: str, as_json: bool = True) -> dict[str, Any]:
    values = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (name and equals):
            raise UsageError(f"{flag} takes NAME=VALUE, not '{word}'; write it like {flag} {example}")
        try:
            values[name.strip()] = json.loads(text) if as_json else text
        except RecursionError:
            raise too_deep(flag) from None
        except ValueError:
            values[name.strip()] = text
    require_shallow(values, flag)
    return values


def _discover() -> Path | None:
    present = [Path(name) for name in OWN_FILES if Path(name).is_file()]
    if len(present) > 1:
        raise UsageError(f"both {present[0]} and {present[1]} exist; remove one, or choose with --config")
    if present:
        return present[0]
    project = Path("pyproject.toml")
    if project.is_file() and "shardparity" in _tools(_parse(project)):
        return project
    return None


def _tools(document: Any) -> Mapping[str, Any]:
    tools = document.get("tool") if isinstance(document, dict) else None
    return tools if isinstance(tools, dict) else {}


def _read(path: Path) -> Any:
    document = _parse(path)
    if "shardparity" in _tools(document):
        return _tools(document)["shardparity"]
    if path.name == "pyproject.toml":
        raise UsageError(f"{path} has no [tool.shardparity] table; add one, or name another file")
    return {} if document is None else document


def _parse(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".toml":
        return tomllib.loads(read_toml_text(path, MAX_BYTES))
    if suffix not in (".yaml", ".yml"):
        raise UsageError(f"{path} is neither TOML nor YAML; give a file that ends in .toml, .yaml or .yml")
    return parse_yaml(decode_text(read_bytes(path, MAX_BYTES), str(path)), str(path))
