"""Questions asked before any case runs."""

import pickle
from typing import Any

from shardparity import checks
from shardparity.core.abilities import METHODS, Abilities
from shardparity.core.errors import UsageError, way_out
from shardparity.core.importing import import_user_module, load_module_file
from shardparity.core.own_models import registered_models
from shardparity.core.settings import Settings
from shardparity.parallelizers.loading import as_parallelizer, load_parallelizer

# The user's code gets a process for itself, so there is one at most.
_loaded: list[Any] = []


def load(settings: Settings, registering: dict[str, str], has_loaded_before: bool) -> None:
    """Runs the user's code, so it is for processes that will not compute a reference."""
    try:
        parallelizer = parallelizer_for(settings, registering)
    except UsageError as error:
        if not has_loaded_before:
            raise
        # The call was right, so this is one case's failure.
        raise RuntimeError(f"loading it failed: {error}") from error.__context__
    _loaded.append(parallelizer)


def parallelizer_for(settings: Settings, registering: dict[str, str]) -> Any:
    if _loaded:
        return _loaded[0]
    for name in settings.imports:
        import_user_module(name)
    for name, file in registering.items():
        load_module_file(name, file)
    if settings.handed.parallelizer:
        return as_parallelizer(settings.parallelizer, pickle.loads(settings.handed.parallelizer))
    return load_parallelizer(settings.parallelizer)


def abilities(settings: Settings, registering: dict[str, str]) -> Abilities:
    parallelizer, name = parallelizer_for(settings, registering), settings.parallelizer
    unsupported = {
        check: f"{check} needs {method}(), which {name} lacks"
        for check in checks.NAMES
        for method in getattr(checks.load_check(check), "NEEDS", ())
        if not hasattr(parallelizer, method)
    }
    for check, reason in getattr(parallelizer, "unsupported_checks", {}).items():
        if check not in checks.NAMES:
            raise UsageError(f"{name}.unsupported_checks names '{check}'; {way_out(check, checks.NAMES)}")
        unsupported[check] = str(reason)
    return Abilities(
        methods=frozenset(method for method in METHODS if callable(getattr(parallelizer, method, None))),
        unsupported_checks=unsupported,
        models=registered_models(),
        classes=tuple(each.__name__ for each in getattr(parallelizer, "pretrained_classes", ())),
    )
