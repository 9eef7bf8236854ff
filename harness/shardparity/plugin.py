"""The pytest plugin. It adds flags, and loads nothing more until a suite asks for cases."""

from typing import Any

import pytest

from shardparity.config.flags import COMMON_FLAGS, SELECTION_FLAGS

_FLAGS = (*SELECTION_FLAGS, *COMMON_FLAGS)
_RUN = pytest.StashKey[Any]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shardparity")
    for flag in _FLAGS:
        kind: dict[str, Any] = {"action": "append" if flag.repeatable else "store", "metavar": flag.metavar}
        kind = kind if flag.metavar else {"action": "store_true"}
        group.addoption(f"--parity-{flag.spelled}", dest=f"parity_{flag.name}", default=None, help=flag.help, **kind)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity(check): run the test for each of shardparity's cases of that check")
    config.pluginmanager.register(_Relay(config), "shardparity-relay")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.getoption("parity_out") and not hasattr(session.config, "workerinput"):
        _run_of(session.config).take_over_the_file()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("parity"):
        _run_of(metafunc.config).parametrize(metafunc, marker.args)


@pytest.fixture
def parity(request: pytest.FixtureRequest) -> Any:
    """Call it with a case, to run that case and pass, skip or fail the test by its outcome."""
    return lambda case: _run_of(request.config).verify(case, request.node)


class _Relay:
    """Under xdist the controller collects nothing, and learns of the run from the first report that has a result."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
        report = yield
        if _RUN in self._config.stash and call.when == "call":
            self._config.stash[_RUN].attach(item, report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "shardparity") and not hasattr(self._config, "workerinput"):
            _run_of(self._config).collect(report.shardparity)


def _run_of(config: pytest.Config) -> Any:
    if _RUN not in config.stash:
        from shardparity.pytest_run import PytestRun

        flags = {flag.name: config.getoption(f"parity_{flag.name}") for flag in _FLAGS}
        config.stash[_RUN] = PytestRun(config, flags)
        config.pluginmanager.register(config.stash[_RUN], "shardparity-run")
    return config.stash[_RUN]
