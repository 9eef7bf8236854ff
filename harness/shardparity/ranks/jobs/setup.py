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


def parallelizer_for(settings: Settings, registering: dict[str, str]) -> Any:
    """Runs the user's code, so it is for processes that will not compute a reference."""
    import_parallelizer(settings, registering)
    if settings.handed.parallelizer:
        return as_parallelizer(settings.parallelizer, pickle.loads(settings.handed.parallelizer))
    return load_parallelizer(settings.parallelizer)


def import_parallelizer(settings: Settings, registering: dict[str, str]) -> None:
    """The imports alone, so that they can be timed. `parallelizer_for` then finds them done."""
    for name in settings.imports:
        import_user_module(name)
    for name, file in registering.items():
        load_module_file(name, file)
    if ":" in settings.parallelizer and not settings.handed.parallelizer:
        import_user_module(settings.parallelizer.partition(":")[0])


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
