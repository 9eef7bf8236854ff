"""The table of planted faults."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from shardparity.config.base import Section
from shardparity.system.errors import UsageError, suggestion
from shardparity.system.files import read_fixture

_PLANTED = "shardparity.selftest.planted."


def full_name(name: str) -> str:
    return _PLANTED + name if ":" in name else name


class Host(Section):
    model: str
    right: str
    plan: dict[str, int]


class Fault(Section):
    name: str
    report: str = ""
    host: Host
    planted: str
    names: tuple[str, ...] = ()
    settings: dict[str, Any] = Field(default_factory=dict)
    """Those without which the faulty code never runs."""
    faint: str = ""
    stops: tuple[str, ...] = ()
    """The checks that the fault hangs or aborts. Anywhere else, that is the planted code being broken."""


def planted_faults(names: Sequence[str] = ()) -> list[Fault]:
    table = read_fixture("faults.toml")
    for name in names:
        if name not in table["faults"]:
            raise UsageError(f"there is no planted fault '{name}'; {suggestion(name, table['faults'])}")
    rows = {name: row for name, row in table["faults"].items() if name in names or not names}
    hosts = table["hosts"]
    return [Fault.parse(row | {"name": name, "host": hosts[row["host"]]}, "faults.toml") for name, row in rows.items()]
