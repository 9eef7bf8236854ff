"""Brings a file of expectations up to date with runs, and leaves the rest of its text as it is."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT

from shardparity.results import expectations
from shardparity.results.expectations import Environment, Expectation, Expectations, fits, is_shipped, unforeseen
from shardparity.results.result import Outcome, Result
from shardparity.results.run_file import Run
from shardparity.system.errors import UsageError
from shardparity.system.file_locks import taking_turns
from shardparity.system.files import read_toml_text, write_atomically, writing

Seen = Sequence[tuple[Result, Environment]]
# The comments that head an entry belong to the one before it, so an entry that goes leaves this mark for its comments.
_EMPTIED = "emptied-by-shardparity"
_EMPTIED_TABLE = re.compile(rf"^[ \t]*\[\[[^\n]*\n{_EMPTIED} = (\d+)\n+", re.MULTILINE)
_COMMENT_OR_BLANK = re.compile(r"^[ \t]*(?:#.*)?\n", re.MULTILINE)


def update_expectations(name: str, runs: Sequence[Run], reason: str | None) -> list[str]:
    """Returns a line for each change."""
    path = Path(name).expanduser()
    if is_shipped(name):
        raise UsageError(f"'{name}' is a shipped file; name one of your own, such as {name}.toml")
    with writing(path, "name another file"), taking_turns(path):
        return _update(name, path, runs, reason)


def _update(name: str, path: Path, runs: Sequence[Run], reason: str | None) -> list[str]:
    text = read_toml_text(path, expectations.MAX_BYTES) if path.exists() else f"schema = {expectations.SCHEMA}\n"
    # Where several runs on the same hardware have a case, the last one counts.
    latest = {(each.id, _hardware(run.environment)): (each, run.environment) for run in runs for each in run.results}
    seen, changes = list(latest.values()), list[str]()

    text = _without_mended(text, name, seen, changes)
    for entry, results in _new_entries(Expectations.parse(text, name), seen):
        entry["reason"] = (reason or "").strip() or results[0].message
        table = {key: _array(value) if isinstance(value, list) else value for key, value in entry.items() if value}
        text = f"{text.rstrip()}\n\n[[expect]]\n{tomlkit.dumps(table)}"
        changes += [f"added {result.outcome}: {result.id}" for result in results]
    if changes:
        Expectations.parse(text, name)
        _write(path.resolve(), text)
    return [*changes, f"{name} is {'updated' if changes else 'up to date'}"]


def _without_mended(text: str, name: str, seen: Seen, changes: list[str]) -> str:
    entries, document = Expectations.parse(text, name).entries, tomlkit.parse(text.removesuffix("\n") + "\n")
    tables: Any = document.get("expect") if entries else document.pop("expect", None)
    if entries and not isinstance(tables, AoT):
        raise UsageError(f"{name} has its entries in one array, which cannot be updated; write each as [[expect]]")
    comments = {}
    for index, entry in enumerate(entries):
        named = [result for result, environment in seen if entry.names(result.id) and entry.holds_in(environment)]
        before = tables[index].as_string()
        changes += [*_drop_cases(entry, tables[index], named), *_drop_values(entry, tables[index], named)]
        if not tables[index]["case"]:
            comments[index] = "".join(_COMMENT_OR_BLANK.findall(before))
            del tables[index]
            tables.insert(index, {_EMPTIED: index})
    return _EMPTIED_TABLE.sub(lambda match: comments[int(match[1])], tomlkit.dumps(document))


def _drop_cases(entry: Expectation, table: Any, named: list[Result]) -> Iterator[str]:
    """A wider pattern may cover cases that the runs lack, so it stays, and gets an exception. A skip says nothing."""
    for case in dict.fromkeys(each.id for each in named if not (entry.foresees(each) or each.outcome.is_skip)):
        _remove(table, "case", {case})
        if fits(case, _listed(table, "case")):
            if isinstance(table.get("except", ""), str):
                table["except"] = _array(_listed(table, "except"))
            table["except"].append(case)
        yield f"removed {' or '.join(entry.outcome)}: {case}"


def _drop_values(entry: Expectation, table: Any, named: list[Result]) -> Iterator[str]:
    """Those that none of the entry's cases gets wrong any more, if the runs have all of its cases."""
    still = [result for result in named if entry.foresees(result)]
    if still and set(_listed(table, "case")) <= {result.id for result in still}:
        wrong = {name for result in still for name in result.wrong}
        written = zip(_listed(table, "values"), entry.values, strict=True)
        mended = {text for text, pattern in written if not any(fits(name, [pattern]) for name in wrong)}
        _remove(table, "values", mended)
        if mended and not table["values"]:
            del table["values"]
        yield from (f"removed the value '{text}': {entry.case[0]}" for text in sorted(mended))


def _new_entries(known: Expectations, seen: Seen) -> Iterator[tuple[dict[str, Any], list[Result]]]:
    passes = {result.id for result, _ in seen if result.outcome is Outcome.PASS}
    groups = defaultdict(list)
    for result, environment in seen:
        met = [entry for entry in known.naming(result, environment) if entry.foresees(result)]
        is_failure = result.outcome is not Outcome.PASS and not (result.outcome.is_skip and result.expected)
        if is_failure and (not met or unforeseen(result, met)):
            hardware = _hardware(environment) if result.id in passes else ()
            for values, gist in _faults(result, unforeseen(result, met)):
                groups[str(result.outcome), values, gist, hardware].append(result)
    for (outcome, values, gist, hardware), results in groups.items():
        entry = {"case": sorted({result.id for result in results}), "outcome": outcome, "values": list(values)}
        yield entry | {"message": gist, "hardware": list(hardware)}, results


def _hardware(environment: Environment) -> tuple[str, ...]:
    return tuple(sorted(set(map(str, environment.get("devices", ())))))


def _remove(table: Any, key: str, texts: set[str]) -> None:
    for index in reversed([index for index, text in enumerate(_listed(table, key)) if text in texts]):
        if isinstance(table[key], str):
            table[key] = []
        else:
            del table[key][index]


def _listed(table: Any, key: str) -> list[str]:
    value = table.get(key, [])
    return [value] if isinstance(value, str) else list(value)


def _faults(result: Result, wrong: list[str]) -> list[tuple[tuple[str, ...], str]]:
    """The values and the message of each entry. An exception after a mismatch gets its own, or any would do."""
    if result.outcome is not Outcome.MISMATCH or Outcome.ERROR not in wrong:
        return [(tuple(wrong), _gist(result) if result.outcome is Outcome.ERROR else "")]
    values = tuple(name for name in wrong if name != Outcome.ERROR)
    return [*([(values, "")] if values else []), ((str(Outcome.ERROR),), _gist(result))]


def _gist(result: Result) -> str:
    """The kind of an exception, which stays when its text, its rank and its line change."""
    raised = re.search(r"raised \w+", result.message)
    return raised[0] if raised else ""


def _array(items: list[str]) -> Any:
    array = tomlkit.array().multiline(True)
    array.extend(items)
    return array


def _write(path: Path, text: str) -> None:
    has_returns = path.exists() and b"\r\n" in path.read_bytes()
    write_atomically(path, (text.replace("\n", "\r\n") if has_returns else text).encode())
