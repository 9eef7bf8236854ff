"""The suites' flags and fixtures come from the installed package's plugin, so say so when it is missing."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("shardparity"):
        raise pytest.UsageError("shardparity is not installed; run: pip install -c constraints.txt -e .")
