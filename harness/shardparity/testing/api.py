"""The ways into a user's tests. Further keyword arguments are keys of the config, and no config file is read."""

import os
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from shardparity.config.audit import Audit
from shardparity.config.parallelizers import DEFAULT_PARALLELIZER
from shardparity.config.plan import Plan
from shardparity.reporting import audits
from shardparity.reporting.text import escape_terminal, headline, tally
from shardparity.results.expectations import Expectations
from shardparity.results.result import Outcome
from shardparity.run.auditing import audit_run
from shardparity.system.errors import ParityWarning, UsageError
from shardparity.testing.cases import ParityCase, PlanLike, failure_text, make_cases, results_of


def assert_parity(
    model: Any,
    parallelizer: Any = DEFAULT_PARALLELIZER,
    plan: PlanLike = None,
    *,
    inputs: Any = None,
    loss: Any = None,
    class_name: str | None = None,
    **settings: Any,
) -> None:
    """Checks a split, and raises AssertionError with the diagnosis unless something passes and nothing fails.

    It starts its own ranks, so it needs no torchrun. It reads no config file, writes no run file, and leaves your model
    as it is. Objects reach the ranks by cloudpickle, so lambdas and closures will do.

    - `model` is any name that `shardparity check` takes, a transformers class, a `torch.nn.Module`, or a function that
      builds one. `class_name` stands for `--class`.
    - `inputs`, and perhaps `loss`, go with [a module](parallelizers.md#your-own-model) that is not of transformers or
      peft.
    - `parallelizer` is a name as for `--parallelizer`, or the function, object or registry itself.
    - `plan` is a `Plan`, or a dict of its settings. The default is `pp=2`.
    - `settings` are keys of the [config](config.md), such as `checks`, `dtype`, `options` or `expectations`.

    A skip gives a `ParityWarning`, or fails if you named the `checks`. A wrong call raises `UsageError`.

    ```python
    assert_parity("LlamaForCausalLM", split, {"tp": 2})
    assert_parity(MyNet(), split, {"tp": 2}, inputs={"states": torch.randn(5, 8)}, checks="forward,gradients")
    ```
    """
    __tracebackhide__ = True
    # A check that was asked for by name must not go unrun.
    settings = {"strict": bool(settings.get("checks")), "inputs": inputs, "loss": loss} | settings
    results = results_of(make_cases([model], parallelizer, [plan], settings, class_name))
    if failures := [failure_text(result) for result in results if not result.expected]:
        raise AssertionError("\n\n".join([tally(results), *failures]))
    if not any(result.outcome is Outcome.PASS for result in results):
        reasons = dict.fromkeys(f"{result.outcome}: {result.expectation or result.message}" for result in results)
        raise AssertionError(escape_terminal("\n".join(["nothing was proven", *reasons])))
    for result in (result for result in results if result.outcome.is_skip and not result.expectation):
        warnings.warn(escape_terminal(f"{headline(result)} was not run: {result.message}"), ParityWarning, stacklevel=2)


def assert_audit(command: str | Sequence[str | os.PathLike[str]], **settings: Any) -> None:
    """Audits a training command, and raises AssertionError unless a stage passes and none fails.

    `command` is a string or a list of words. `settings` are the flags of `shardparity audit`, such as `steps=3`, except
    for `out`.
    """
    __tracebackhide__ = True
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    if not words or "out" in settings:
        raise UsageError("assert_audit takes a command, and writes no run file; use `shardparity audit --out` for one")
    settings = {name: str(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    audit = Audit.parse(settings | {"command": words}, "assert_audit")
    if not (judged := audit_run(audit, Expectations.load(audit.expectations), print)):
        return
    results = judged[1]
    if text := audits.failures(results):
        raise AssertionError(f"{tally(results)}\n{text}")
    if not any(result.outcome is Outcome.PASS for result in results):
        raise AssertionError(escape_terminal("\n".join(["nothing was proven", *audits.remarks(results)])))
    for line in (line for line in audits.remarks(results) if line.startswith("skipped")):
        warnings.warn(escape_terminal(line), ParityWarning, stacklevel=2)


def parametrize_with_cases(
    models: Any, parallelizer: Any = DEFAULT_PARALLELIZER, plans: Any = None, **settings: Any
) -> Any:
    """A pytest mark that gives the test a `case` for each model, plan and check. The test calls it.

    It takes one model or several, and one plan or several, each as for `assert_parity`. A skip or a known failure skips
    the test. The cases are listed when the module is imported, which takes some seconds.

    ```python
    @parametrize_with_cases(["bert", "T5ForConditionalGeneration"], split, [{"tp": 2}, {"tp": 4}], strict=True)
    def test_parity(case):
        case()
    ```
    """
    import pytest

    return pytest.mark.parametrize("case", _cases(models, parallelizer, plans, settings), ids=repr)


class ParityMixin:
    """Gives a `unittest.TestCase` one test method for each model, plan and check, through `parameterized.expand`.

    ```python
    class TestSplit(ParityMixin, unittest.TestCase):
        models = ["bert", "T5ForConditionalGeneration"]
        parallelizer = split
        plans = [{"tp": 2}, {"tp": 4}]
        settings = {"checks": "forward,roundtrip"}
    ```
    """

    models: ClassVar[Any] = None
    """One model or several, as for `assert_parity`."""
    parallelizer: ClassVar[Any] = DEFAULT_PARALLELIZER
    """The code under test."""
    plans: ClassVar[Any] = None
    """One plan or several."""
    settings: ClassVar[Mapping[str, Any]] = {}
    """Keys of the config."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        from parameterized import parameterized

        super().__init_subclass__(**kwargs)
        if hasattr(cls, "model") and cls.models is None:
            raise UsageError(f"{cls.__name__} sets `model`, and so has no parity tests; call it `models`")
        if cls.models is None:
            return

        def test_parity(self: Any, name: str, case: ParityCase) -> None:
            __tracebackhide__ = True
            case()

        # A subclass's cases replace those that it inherits.
        methods: dict[str, Any] = dict.fromkeys(name for name in dir(cls) if re.match(r"test_parity_\d", name))
        cases = _cases(cls.models, cls.parallelizer, cls.plans, cls.settings)
        parameterized.expand([(repr(case), case) for case in cases], namespace=methods)(test_parity)
        for name, method in methods.items():
            setattr(cls, name, method)


def _cases(models: Any, parallelizer: Any, plans: Any, settings: Mapping[str, Any]) -> list[ParityCase]:
    is_one = isinstance(models, str | os.PathLike) or callable(models) or not isinstance(models, Iterable)
    plans = [plans] if plans is None or isinstance(plans, Plan | Mapping) else plans
    return make_cases([models] if is_one else models, parallelizer, plans, settings)
