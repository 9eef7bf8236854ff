"""A run under pytest: cases become tests, and their results come back on the tests' reports."""

import contextlib
import io
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pytest
from rich.console import Console

from shardparity.cases.case import Case
from shardparity.cases.checks import CHECKS
from shardparity.config.loading import load_settings
from shardparity.config.settings import Settings
from shardparity.reporting.summary import print_summary
from shardparity.reporting.text import environment_line, escape_terminal, explanation, outcome_label
from shardparity.results.expectations import Expectations
from shardparity.results.recording import Recording
from shardparity.results.result import Outcome, Result
from shardparity.results.resume import Opening, open_run
from shardparity.run.matrix import Selection
from shardparity.run.session import Session
from shardparity.system.errors import UsageError
from shardparity.system.importing import is_installed

_MESSAGE = pytest.StashKey[dict[str, Any]]()


class PytestRun:
    def __init__(self, config: pytest.Config, flags: dict[str, Any]) -> None:
        self._config, self._flags = config, flags
        self._recording: Recording | None = None
        self._header: list[str] = []
        self._refusal: str | None = None
        self._has_reported, self._results_to_complete = False, 0
        # A resumed run's results are reported again, so that pytest's own reports are whole.
        self._kept: dict[str, Result] = {}
        self._opening: Opening | None = None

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
            self.take_over_the_file()
            earlier = self._recording.run if self._recording else open_run(self._settings)
            selection = self._session.select()
            # A fixture can change what a case does.
            plugins = (getattr(each, "__file__", None) for each in self._config.pluginmanager.get_plugins())
            self._session.rest_on(file for file in plugins if isinstance(file, str) and not is_installed(file))
            self._opening = self._session.opening(earlier, selection)
            self._kept = {result.id: result for result in earlier.results if result.id in self._opening.kept}
            return selection
        except UsageError as error:
            return error

    def take_over_the_file(self) -> None:
        """As early as can be. If that is refused, it is again when the first result is to be written."""
        if self._recording or self._config.getoption("collectonly"):
            return
        with contextlib.suppress(UsageError):
            if hasattr(self._config, "workerinput"):
                # For a file that a config names, of which the controller does not know yet.
                Recording(self._settings).release()
            else:
                self._recording = Recording(self._settings)

    def parametrize(self, metafunc: pytest.Metafunc, named: Sequence[str]) -> None:
        """Where no check is named, those that have no file of their own beside this test's."""
        folder = metafunc.definition.path.parent
        checks = named or [name for name in CHECKS if not (folder / f"test_{name}.py").exists()]
        if isinstance(self._selection, UsageError):
            # As a test and not a collection error, since only so does it come back from an xdist worker.
            metafunc.parametrize("case", [pytest.param(self._selection, id="refused")] if checks else [])
            return
        cases = [case for case in self._selection.cases if case.check in checks]
        metafunc.parametrize(
            "case", cases, ids=[f"{case.spec}-{case.plan}" + f"-{case.check}" * (not named) for case in cases]
        )

    def verify(self, case: Case | UsageError, item: pytest.Item) -> None:
        try:
            if isinstance(case, UsageError):
                raise case
            result = self._kept.get(case.id) or self._session.run(case)
        except UsageError as error:
            item.stash[_MESSAGE] = {"refusal": escape_terminal(" ".join(str(error).split()))}
            result = None
        if result is None:
            pytest.fail(item.stash[_MESSAGE]["refusal"], pytrace=False)

        assert isinstance(self._selection, Selection) and self._opening
        self._session.rest_on([item.path])
        message = {"result": result.model_dump(mode="json"), "sources": self._session.sources}
        first = {
            "opening": self._opening.model_dump(mode="json"),
            "cases": len(self._selection.cases),
            "readings": self._selection.readings,
        }
        item.stash[_MESSAGE] = message | {"is_kept": result.id in self._kept} | ({} if self._has_reported else first)
        self._has_reported = True
        item.user_properties += [(name, str(getattr(result, name))) for name in ("id", "outcome", "ratio")]
        if not result.expected:
            pytest.fail(f"{outcome_label(result)}: {explanation(result)}", pytrace=False)
        if result.outcome.is_skip:
            pytest.skip(escape_terminal(f"{result.outcome}: {result.message}"))
        if result.outcome is not Outcome.PASS:
            pytest.xfail(escape_terminal(f"{result.outcome}: {result.expectation}"))

    def attach(self, item: pytest.Item, report: Any) -> None:
        if _MESSAGE in item.stash:
            report.shardparity = item.stash[_MESSAGE]

    def collect(self, message: dict[str, Any]) -> None:
        """In the one process that writes."""
        try:
            if "refusal" in message:
                raise UsageError(message["refusal"])
            recording = self._recording = self._recording or Recording(self._settings)
            if "opening" in message and not self._header:
                recording.begin(opening := Opening.model_validate(message["opening"]))
                # A new run is of whatever tests were chosen. A resumed one is of all its cases.
                self._results_to_complete = message["cases"] if self._settings.resume else 0
                environment = environment_line(opening.environment, self._settings.dtype, self._settings.seed)
                self._header = [environment, *message["readings"], *filter(None, [opening.remark])]
            if not message["is_kept"]:
                recording.add(Result.model_validate(message["result"]), message["sources"])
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
        # Cases run by model, so pytest would begin a new line for the file of nearly each.
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.showfspath = False
        # An xdist worker does not know which cases it will get, and has no idle core.
        if isinstance(self._selection, Selection) and not hasattr(self._config, "workerinput"):
            cases = (case for case in map(_case_of, session.items) if isinstance(case, Case))
            self._session.look_ahead([case for case in cases if case.id not in self._kept])

    def pytest_report_collectionfinish(self) -> list[str]:
        refused = isinstance(self._selection, UsageError) and self._config.getoption("collectonly")
        return [f"shardparity: error: {self._selection}"] if refused else []

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._config.getoption("collectonly") and isinstance(self._selection, UsageError):
            session.exitstatus = 2
        if recording := self._recording:
            has_ended = not (session.shouldstop or session.shouldfail) and exitstatus in (0, 1)
            recording.run.complete = has_ended and len(recording.run.results) >= self._results_to_complete
            is_interrupted = exitstatus == pytest.ExitCode.INTERRUPTED and not self._refusal
            try:
                recording.close() if self._header or is_interrupted else recording.undo()
            except UsageError as error:
                self._refusal = str(error)
            if self._header and exitstatus == pytest.ExitCode.OK:
                session.exitstatus = recording.run.exit_status
        if self._refusal:
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._recording and self._header:
            terminalreporter.section("shardparity")
            text = io.StringIO()
            console = Console(file=text, force_terminal=terminalreporter.hasmarkup, highlight=False, width=160)
            expectations = Expectations.load(self._settings.expectations)
            print_summary(console, self._recording.run, expectations, explain_failures=False)
            terminalreporter.write_line("\n".join([*map(escape_terminal, self._header), text.getvalue().rstrip()]))
        if self._refusal:
            terminalreporter.write_line(f"shardparity: error: {self._refusal}", red=True)

    def _refuse(self, error: UsageError) -> None:
        self._refusal = self._refusal or str(error)
        for name in ("dsession", "session"):
            if running := self._config.pluginmanager.get_plugin(name):
                running.shouldstop = "shardparity refused the call"


def _case_of(item: pytest.Item) -> Any:
    return getattr(getattr(item, "callspec", None), "params", {}).get("case")
