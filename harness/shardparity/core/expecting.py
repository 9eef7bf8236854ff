"""Brings a file of expectations up to date with runs, and leaves the rest of its text as it is."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT

from shardparity.core.errors import UsageError
from shardparity.core.expectations import MAX_BYTES, SCHEMA, Expectations, fits, is_shipped, unforeseen
from shardparity.core.files import read_toml_text, write_atomically
from shardparity.core.results import Outcome, Result
from shardparity.core.run import Run

_SEED = re.compile(r"/seed\d+$")
# tomlkit would drop the comments that follow a table along with it, and those head the next entry.
_EMPTIED = "emptied-by-shardparity"
_EMPTIED_TABLE = re.compile(rf"^[ \t]*\[\[[^\n]*\n((?:[ \t]*(?:#[^\n]*)?\n)*?)[ \t]*{_EMPTIED} = true\n?", re.MULTILINE)


def update_expectations(name: str, runs: Sequence[Run], reason: str | None) -> list[str]:
    """Returns a line for each change."""
    path = Path(name).expanduser()
    if is_shipped(name):
        raise UsageError(f"'{name}' is a shipped file; name one of your own, such as {name}.toml")
    text = read_toml_text(path, MAX_BYTES) if path.exists() else f"schema = {SCHEMA}\n"
    known, document = Expectations.parse(text, name), tomlkit.parse(text if text.endswith("\n") else f"{text}\n")
    if known.entries and not isinstance(document["expect"], AoT):
        raise UsageError(f"{name} has its entries in one array, which cannot be updated; write each as [[expect]]")
    # Where several runs have a case, the last one counts.
    latest = {result.id: (result, run.environment) for run in runs for result in run.results}
    changes = _take_out(known, document, list(latest.values()))
    if not known.entries:
        document.pop("expect", None)

    text = _EMPTIED_TABLE.sub(r"\1", tomlkit.dumps(document))
    known, groups = Expectations.parse(text, name), defaultdict(list)
    for result, environment in latest.values():
        met = [entry for entry in known.naming(result, environment) if entry.foresees(result)]
        is_failure = result.outcome is not Outcome.PASS and not (result.outcome.is_skip and result.expected)
        if is_failure and (not met or unforeseen(result, met)):
            groups[result.outcome, tuple(unforeseen(result, met)), _gist(result)].append(result)
    for (outcome, values, gist), results in groups.items():
        entry = {"case": sorted({_any_seed(result.id) for result in results}), "outcome": str(outcome)}
        entry |= {"values": list(values), "message": gist, "reason": (reason or "").strip() or results[0].message}
        text = f"{text.rstrip()}\n\n{_entry_text(entry)}"
        changes += [f"added {outcome}: {result.id}" for result in results]
    if changes:
        Expectations.parse(text, name)
        _write(path.resolve(), text)
    return [*changes, f"{name} is {'updated' if changes else 'up to date'}"]


def _take_out(known: Expectations, document: Any, results: list[tuple[Result, Any]]) -> list[str]:
    changes = []
    for entry, table in zip(known.entries, document.get("expect", ()), strict=True):
        named = [result for result, environment in results if entry.names(result.id) and entry.holds_in(environment)]
        # A skip says nothing about a failure, and one seed that still fails keeps the entry for the others.
        still = {_any_seed(result.id) for result in named if entry.foresees(result)}
        for result in (each for each in named if not (entry.foresees(each) or each.outcome.is_skip)):
            pattern = result.id if _any_seed(result.id) in still else _any_seed(result.id)
            if _drop(table, {pattern, result.id}, pattern):
                changes.append(f"removed {' or '.join(entry.outcome)}: {result.id}")
        if not table["case"]:
            for key in list(table):
                del table[key]
            table.value.append(_EMPTIED, True)
    return changes


def _drop(table: Any, exact: set[str], pattern: str) -> bool:
    """A wider pattern may cover cases that the runs lack, so it stays, and gets an exception."""
    cases, exceptions = (_listed(table, key) for key in ("case", "except"))
    if pattern in exceptions or not cases:
        return False
    if isinstance(table["case"], str):
        table["case"] = [] if table["case"] in exact else table["case"]
    else:
        for index in reversed([index for index, case in enumerate(cases) if case in exact]):
            del table["case"][index]
    if fits(pattern.replace("/seed*", "/seed0"), _listed(table, "case")) or not exact & set(cases):
        if isinstance(table.get("except", ""), str):
            table["except"] = _array(exceptions)
        table["except"].append(pattern)
    return True


def _listed(table: Any, key: str) -> list[str]:
    value = table.get(key, [])
    return [value] if isinstance(value, str) else list(value)


def _any_seed(case_id: str) -> str:
    return _SEED.sub("/seed*", case_id)


def _gist(result: Result) -> str:
    """The kind of an exception, which stays when its text, its rank and its line change."""
    raised = re.search(r"raised \w+", result.message) if result.outcome is Outcome.ERROR else None
    return raised[0] if raised else ""


def _array(items: list[str]) -> Any:
    array = tomlkit.array().multiline(True)
    array.extend(items)
    return array


def _entry_text(entry: dict[str, Any]) -> str:
    table = {key: _array(value) if isinstance(value, list) else value for key, value in entry.items() if value}
    return f"[[expect]]\n{tomlkit.dumps(table)}"


def _write(path: Path, text: str) -> None:
    try:
        has_returns = path.exists() and b"\r\n" in path.read_bytes()
        write_atomically(path, (text.replace("\n", "\r\n") if has_returns else text).encode())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; name another file") from None
