"""Turns the objects that a test names into cases."""

import atexit
import multiprocessing.util  # noqa: F401  Its exit handler waits for the workers, so it must be older than ours.
import os
import unittest
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardparity.cases.case import Case
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings, UserObjects
from shardparity.reporting.text import escape_terminal, explanation, headline, outcome_label
from shardparity.results.result import Outcome, Result
from shardparity.run.session import Session
from shardparity.system.errors import UsageError
from shardparity.system.pickling import name_of, packed

PlanLike = Plan | Mapping[str, Any] | None
_NOT_FOR_TESTS = ("resume", "failed_in", "models", "profile", "out", "shard", "durations")
# One session at a time keeps its processes, however many a test module has made.
_warm: list[Session] = []


@dataclass(frozen=True, repr=False)
class ParityCase:
    """Call it, to pass, fail or skip the running test."""

    _session: Session
    _case: Case

    def __call__(self) -> None:
        __tracebackhide__ = True
        result = self._result()
        if not result.expected:
            raise AssertionError(failure_text(result))
        if result.outcome is not Outcome.PASS:
            raise unittest.SkipTest(escape_terminal(f"{outcome_label(result)}: {result.expectation or result.message}"))

    def __repr__(self) -> str:
        return f"{self._case.spec}-{self._case.plan}-{self._case.check}"

    def _result(self) -> Result:
        return _warmed(self._session).run(self._case)


def make_cases(
    models: Iterable[Any],
    parallelizer: Any,
    plans: Iterable[PlanLike],
    settings: Mapping[str, Any],
    class_name: str | None = None,
) -> list[ParityCase]:
    if "SHARDPARITY_WORKER" in os.environ:
        raise UsageError(
            "a module that the ranks import starts a parity test itself; "
            "move that call into a test or under `if __name__ == '__main__'`, or hand over the object and not its name"
        )
    for key in settings.keys() & set(_NOT_FOR_TESTS):
        raise UsageError(f"'{key}' is a setting of a whole run, and not of a test; remove it")
    inputs, loss = settings.get("inputs"), settings.get("loss")
    settings = {name: value for name, value in settings.items() if name not in ("inputs", "loss")}
    names, factories = list[str](), dict[str, bytes]()
    for model in models:
        name, factory = _named(model, inputs, loss)
        # Two objects of one class must not be taken for the same model.
        names.append(f"{name}{len(names) + 1}" if name in factories else name)
        factories |= {names[-1]: factory} if factory else {}
    if not names:
        raise UsageError("no model is given, so nothing would be tested; name one or more")
    is_named = isinstance(parallelizer, str)
    objects = UserObjects(None if is_named else packed(parallelizer, "the parallelizer"), factories)
    own = {"models": names, "parallelizer": parallelizer if is_named else name_of(parallelizer)}

    cases = []
    for plan in plans:
        session = Session(Settings.parse({**settings, **own, "plan": plan or {}}, "the test").with_objects(objects))
        selection = _warmed(session).select(names[0] if class_name else None, class_name)
        cases += [ParityCase(session, case) for case in selection.cases]
    if not cases:
        raise UsageError("no plan is given, so nothing would be tested; give one or more")
    return cases


def results_of(cases: list[ParityCase]) -> list[Result]:
    try:
        return [case._result() for case in cases]
    finally:
        _cool()


def failure_text(result: Result) -> str:
    return escape_terminal(f"{outcome_label(result)}: {headline(result)}\n") + explanation(result)


def _named(model: Any, inputs: Any, loss: Any) -> tuple[str, bytes | None]:
    is_module = hasattr(model, "state_dict") and not isinstance(model, type)
    if inputs is not None and not is_module:
        raise UsageError("inputs go with a model that is already built; pass one, or leave them out")
    if loss is not None and inputs is None:
        raise UsageError("loss goes with inputs, of which the last is its target; give those too")
    if isinstance(model, str | os.PathLike):
        return os.fspath(model), None
    if isinstance(model, type) and model.__module__.startswith("transformers."):
        return model.__name__, None
    if is_module and inputs is None and not hasattr(model, "save_pretrained"):
        raise UsageError(
            f"inputs cannot be made for a {type(model).__name__}; give inputs=, as a dict, a tuple or a function"
        )
    if is_module:
        made = model if inputs is None else (model, inputs) if loss is None else (model, inputs, loss)
        return name_of(model), packed(lambda: made, "the model")
    if callable(model):
        return name_of(model), packed(model, "the model's function")
    raise UsageError(
        f"a {type(model).__name__} is no model; give a name, a torch.nn.Module, or a function that builds one"
    )


def _warmed(session: Session) -> Session:
    if _warm != [session]:
        _cool()
        _warm.append(session)
    return session


@atexit.register
def _cool() -> None:
    while _warm:
        _warm.pop().close()
