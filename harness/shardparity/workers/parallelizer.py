"""Loads the parallelizer under test, and asks it what it can do."""

import pickle
import re
from typing import Any

from torch import nn

from shardparity.cases.case import Case
from shardparity.cases.checks import CHECKS
from shardparity.catalog.blame import or_unavailable
from shardparity.config.functions import load_function
from shardparity.config.own_models import registered_models
from shardparity.config.parallelizers import METHODS, Abilities
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.parallelizers.loading import PlainFunction, as_parallelizer, load_parallelizer
from shardparity.parallelizers.protocol import reason_to_decline
from shardparity.system.errors import UsageError, refusing, suggestion
from shardparity.system.importing import import_user_module, load_module_file
from shardparity.workers.models import build_for

_MULTIPLES = ("length_multiple", "rows_multiple")
_SCHEDULES = "torch.distributed.pipelining.schedules"


class ParallelizerWorker:
    """A third party's code gets a process for itself, which computes no reference."""

    def __init__(self) -> None:
        self.parallelizer: Any = None
        self._model: nn.Module | None = None

    def load(self, settings: Settings, registering: dict[str, str], has_loaded_before: bool) -> None:
        try:
            self.parallelizer = _load(settings, registering)
        except UsageError as error:
            if not has_loaded_before:
                raise
            # The call was right, so this is one case's failure.
            raise RuntimeError(f"loading it failed: {error}") from error.__context__

    def abilities(self, name: str) -> Abilities:
        unsupported = {
            check.name: f"{check.name} needs {method}(), which {name} lacks"
            for check in CHECKS.values()
            for method in check.needs_methods
            if not hasattr(self.parallelizer, method)
        }
        for check, reason in getattr(self.parallelizer, "unsupported_checks", {}).items():
            if check not in CHECKS:
                raise UsageError(f"{name}.unsupported_checks names '{check}'; {suggestion(check, CHECKS)}")
            unsupported[check] = str(reason)
        methods = {method for method in METHODS if callable(getattr(self.parallelizer, method, None))}
        methods -= {"trainer"} if getattr(self.parallelizer, "answers_on_every_stage", False) else set()
        classes = tuple(each.__name__ for each in getattr(self.parallelizer, "pretrained_classes", ()))
        return Abilities(
            frozenset(methods),
            unsupported,
            classes,
            registered_models(),
            not stated(self.parallelizer).keys().isdisjoint(_MULTIPLES),
        )

    def multiples(self, plan: Plan) -> dict[str, int]:
        given = {name: each for name, each in stated(self.parallelizer).items() if name in _MULTIPLES}
        with refusing("the parallelizer's length_multiple or rows_multiple raised", "give a function of the plan"):
            numbers = {name: each(plan) if callable(each) else each for name, each in given.items()}
        return Settings.parse(numbers, "the parallelizer").model_dump(exclude_unset=True)

    def build_model(self, case: Case) -> None:
        """For `declines`, which alone runs against the case's timeout."""
        self._model = or_unavailable(lambda: build_for(case).model)

    def declines(self, plan: Plan) -> str | None:
        assert self._model is not None
        return reason_to_decline(self.parallelizer, self._model, plan)

    def splitting_code(self, case: Case) -> str | None:
        """The body of a function that returns the split model, given `load()` and `mesh`."""
        if callable(own := getattr(self.parallelizer, "script", None)):
            return str(own(case.plan, case.options))
        name = case.settings.parallelizer
        if isinstance(self.parallelizer, PlainFunction) and re.fullmatch(r"[\w.]+:[\w.]+", name):
            module, function = name.split(":")
            options = f", **{case.options!r}" if case.options else ""
            return f"sys.path.append('.')\nimport {module}\nreturn {module}.{function}(load(), mesh{options})"
        return None


def stated(parallelizer: Any) -> dict[str, Any]:
    """By an object or its function. One that runs torch's schedules need not say that they cut a batch evenly."""
    owner = getattr(parallelizer, "function", parallelizer)
    names = getattr(getattr(owner, "parallelize", owner), "__globals__", {})
    homes = (getattr(each, "__module__", None) for each in names.values() if isinstance(each, type))
    found: dict[str, Any] = {"rows_multiple": lambda plan: plan.microbatches_a_pass} if _SCHEDULES in homes else {}
    for each in (parallelizer, owner):
        found |= {name: getattr(each, name) for name in (*_MULTIPLES, "sums_gradients") if hasattr(each, name)}
    return found


def _load(settings: Settings, registering: dict[str, str]) -> Any:
    for name in settings.imports:
        import_user_module(name)
    for name, file in registering.items():
        load_module_file(name, file)
    for name in settings.training.functions:
        load_function(name)
    if settings.objects.parallelizer:
        return as_parallelizer(settings.parallelizer, pickle.loads(settings.objects.parallelizer))
    return load_parallelizer(settings.parallelizer)
