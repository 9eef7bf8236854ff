"""A run under pytest: cases become tests, and their results come back on the tests' reports."""

import contextlib
import io
from functools import cached_property
from typing import Any

import pytest
from rich.console import Console

from shardparity.core.case import Case
from shardparity.core.claiming import claiming
from shardparity.core.config import load_settings
from shardparity.core.earlier import open_run
from shardparity.core.errors import UsageError
from shardparity.core.expectations import Expectations
from shardparity.core.results import Outcome, Result
from shardparity.core.run import Run
from shardparity.core.settings import Settings
from shardparity.core.sharding import Share
from shardparity.matrix import Selection
from shardparity.reporting.summary import print_summary
from shardparity.reporting.text import environment_line, explanation, harmless, outcome_label
from shardparity.session import Session

_MESSAGE = pytest.StashKey[dict[str, Any]]()


class PytestRun:
    def __init__(self, config: pytest.Config, flags: dict[str, Any]) -> None:
        self._config, self._flags = config, flags
        self._record: Run | None = None
        self._header: list[str] = []
        self._refusal: str | None = None
        self._has_reported, self._results_to_complete = False, 0
        # A resumed run's results are reported again, so that pytest's own reports are whole.
        self._kept: dict[str, Result] = {}
        self._digest: str | None = None

    @cached_property
    def _settings(self) -> Settings:
        return load_settings(self._flags)

    @cached_property
    def _session(self) -> Session:
        session = Session(self._settings)
        self._config.add_cleanup(session.close)
        return session

    @cached_property
    def _selection(self) -> Selection | UsageError:
        try:
            earlier, selection = open_run(self._settings), self._session.select()
            self._digest = self._session.require_same_run(earlier, selection.cases)
            self._kept = {result.id: result for result in earlier.results}
            return selection
        except UsageError as error:
            return error

    def parametrize(self, metafunc: pytest.Metafunc, check: str) -> None:
        if isinstance(self._selection, UsageError):
            # As a test and not a collection error, since only so does it come back from an xdist worker.
            metafunc.parametrize("case", [self._selection], ids=["refused"])
            return
        cases = [case for case in self._selection.cases if case.check == check]
        metafunc.parametrize("case", cases, ids=[f"{case.spec}-{case.plan}" for case in cases])

    def verify(self, case: Case | UsageError, item: pytest.Item) -> None:
        try:
            if isinstance(case, UsageError):
                raise case
            result = self._kept.get(case.id) or self._session.run(case)
        except UsageError as error:
            item.stash[_MESSAGE] = {"refusal": harmless(" ".join(str(error).split()))}
            result = None
        if result is None:
            pytest.fail(item.stash[_MESSAGE]["refusal"], pytrace=False)

        assert isinstance(self._selection, Selection)
        item.stash[_MESSAGE] = {
            "result": result.model_dump(mode="json"),
            "environment": self._session.environment,
            "is_kept": result.id in self._kept,
            "cases": len(self._selection.cases),
            "digest": self._digest,
            "readings": self._selection.readings,
            "shard": None if self._has_reported or not self._selection.share else self._selection.share.model_dump(),
        }
        self._has_reported = True
        item.user_properties += [(name, str(getattr(result, name))) for name in ("id", "outcome", "ratio")]
        if not result.expected:
            pytest.fail(f"{outcome_label(result)}: {explanation(result)}", pytrace=False)
        if result.outcome.is_skip:
            pytest.skip(harmless(f"{result.outcome}: {result.message}"))
        if result.outcome is not Outcome.PASS:
            pytest.xfail(harmless(f"{result.outcome}: {result.expectation}"))

    def attach(self, item: pytest.Item, report: Any) -> None:
        if _MESSAGE in item.stash:
            report.shardparity = item.stash[_MESSAGE]

    def collect(self, message: dict[str, Any]) -> None:
        """In the one process that writes."""
        try:
            if "refusal" in message:
                raise UsageError(message["refusal"])
            if self._record is None:
                record, claim = open_run(self._settings), contextlib.ExitStack()
                self._config.add_cleanup(claim.close)
                claim.enter_context(claiming(record.path))
                self._record, record.environment, record.digest = record, message["environment"], message["digest"]
                # A new run is of whatever tests were chosen. A resumed one is of all its cases.
                self._results_to_complete = message["cases"] if self._settings.resume else 0
                self._record.shard = message["shard"] and Share.model_validate(message["shard"])
                environment = environment_line(message["environment"], self._settings.dtype, self._settings.seed)
                self._header = [environment, *message["readings"]]
            if not message["is_kept"]:
                self._record.add(Result.model_validate(message["result"]))
        except UsageError as error:
            self._refuse(error)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Drops checks that have no cases, and puts a model's cases side by side so that it is built once."""
        if isinstance(self._selection, UsageError):
            return
        order = {case.id: index for index, case in enumerate(self._selection.cases)}
        ours = [item for item in items if item.get_closest_marker("parity")]
        cases = {item: _case_of(item) for item in ours}
        kept = sorted((item for item in ours if isinstance(cases[item], Case)), key=lambda item: order[cases[item].id])
        items[:] = [item for item in items if item not in cases] + kept

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """An xdist worker does not know which cases it will get, and has no idle core."""
        if isinstance(self._selection, Selection) and not hasattr(self._config, "workerinput"):
            cases = (case for case in map(_case_of, session.items) if isinstance(case, Case))
            self._session.look_ahead([case for case in cases if case.id not in self._kept])

    def pytest_report_collectionfinish(self) -> list[str]:
        refused = isinstance(self._selection, UsageError) and self._config.getoption("collectonly")
        return [f"shardparity: error: {self._selection}"] if refused else []

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._config.getoption("collectonly") and isinstance(self._selection, UsageError):
            session.exitstatus = 2
        if self._record:
            try:
                has_ended = not (session.shouldstop or session.shouldfail) and exitstatus in (0, 1)
                self._record.save(complete=has_ended and len(self._record.results) >= self._results_to_complete)
            except UsageError as error:
                self._refusal = str(error)
            if exitstatus == pytest.ExitCode.OK:
                session.exitstatus = self._record.exit_status
        if self._refusal:
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._record:
            terminalreporter.section("shardparity")
            text = io.StringIO()
            console = Console(file=text, force_terminal=terminalreporter.hasmarkup, highlight=False, width=160)
            print_summary(console, self._record, Expectations.load(self._settings.expectations), explain_failures=False)
            terminalreporter.write_line("\n".join([*map(harmless, self._header), text.getvalue().rstrip()]))
        if self._refusal:
            terminalreporter.write_line(f"shardparity: error: {self._refusal}", red=True)

    def _refuse(self, error: UsageError) -> None:
        self._refusal = self._refusal or str(error)
        for name in ("dsession", "session"):
            if running := self._config.pluginmanager.get_plugin(name):
                running.shouldstop = "shardparity refused the call"


def _case_of(item: pytest.Item) -> Any:
    return getattr(getattr(item, "callspec", None), "params", {}).get("case")
