"""The changes between runs, for the terminal and as Markdown."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import groupby, pairwise
from statistics import median_low

from shardparity.reporting.changes import Change, Kind, changes_between, environment_changes
from shardparity.reporting.text import escape_terminal, headline, tally
from shardparity.results.result import Result
from shardparity.results.run_file import Run

# A job summary may not be larger than 1 MiB.
_MOST_IN_MARKDOWN = 50
_MOST_CHARACTERS = 300
_CREEP_NIGHTS = 7


def subject(change: Change) -> str:
    result = change.result
    variant = f" ({result.variant})" if result and result.variant else ""
    return f"{headline(result)}{variant}, {result.dtype}" if result else "the whole run"


def verdict_line(changes: Sequence[Change]) -> str:
    counts = Counter(change.kind for change in changes)
    parts = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return (
        "regression: " if any(kind.is_regression for kind in counts) else "no regression" + ": " * bool(parts)
    ) + parts


def terminal_text(old: Run, new: Run, changes: Sequence[Change]) -> str:
    lines = [f"{name} was cut short" for name, run in ((old.path, old), (new.path, new)) if not run.complete]
    lines += [f"environment: {line}" for line in environment_changes(old, new)]
    lines += [
        f"{change.kind}: {subject(change)}: {change.detail}" for change in changes if change.kind is not Kind.ADDED
    ]
    return escape_terminal("\n".join([*(" ".join(line.split()) for line in lines), verdict_line(changes)]))


def by_hardware(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Oldest first. Runs that began in the same second stay in the order that they were given in."""
    found: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.started):
        found.setdefault(run.hardware, []).append(run)
    return dict(sorted(found.items()))


def last_known(runs: Sequence[Run]) -> Run:
    """The last of these runs. Where it was cut short, the runs before it fill in what it lacks."""
    known: dict[str, Result] = {}
    for run in runs:
        known = ({} if run.complete else known) | {result.id: result for result in run.results}
    return replace(runs[-1], results=list(known.values()))


def due(runs: Sequence[Run]) -> datetime:
    """By when there should be another run: after twice the usual interval, and two days at least."""
    intervals = [later.started - earlier.started for earlier, later in pairwise(runs)]
    return runs[-1].started + 2 * max(timedelta(days=1), median_low(intervals or [timedelta()]))


def latest_changes(runs: Sequence[Run]) -> list[Change]:
    """With no earlier run, every failure is new."""
    earlier = last_known(runs[:-1]) if len(runs) > 1 else Run(runs[-1].path)
    changes = [each for each in changes_between(earlier, runs[-1]) if len(runs) > 1 or each.kind is not Kind.ADDED]
    # A slow rise is within bounds from each night to the next.
    alike = (
        run
        for run in runs[-1 - _CREEP_NIGHTS : -2]
        if all(line.startswith("commit") for line in environment_changes(run, runs[-1]))
    )
    if oldest := next(alike, None):
        named = {each.result.id for each in changes if each.result}
        rises = (
            each
            for each in changes_between(oldest, runs[-1])
            if each.kind is Kind.CREEPING and each.result and each.result.id not in named
        )
        changes += [replace(each, detail=f"{each.detail} since {oldest.started:%Y-%m-%d}") for each in rises]
    return sorted(changes, key=lambda change: list(Kind).index(change.kind))


def markdown(runs: Sequence[Run]) -> str:
    return "\n".join(line for label, own in by_hardware(runs).items() for line in _section(label, own)) + "\n"


def _section(label: str, runs: list[Run]) -> Iterator[str]:
    latest, changes = runs[-1], latest_changes(runs)
    since = f"Since {runs[-2].started:%Y-%m-%d %H:%M} UTC" if len(runs) > 1 else "With no earlier run"
    cut = "" if latest.complete else " The run was cut short."
    yield from (f"## shardparity on {_code(label)}", "")
    if (now := datetime.now(UTC)) > due(runs):
        yield from (f"There has been no run for {(now - latest.started).days} days. This is of the last one.", "")
    yield from (f"{tally(latest.results)}.{cut} {since}, {verdict_line(changes)}.", "")
    if lines := environment_changes(runs[-2], latest) if len(runs) > 1 else []:
        yield from ("### Environment", "", *(f"- {_code(line)}" for line in lines), "")
    for kind, group in groupby((each for each in changes if each.kind is not Kind.ADDED), lambda change: change.kind):
        own = list(group)
        yield from (f"### {kind.capitalize()}", "")
        yield from (f"- {_code(subject(each))}: {_code(each.detail)}" for each in own[:_MOST_IN_MARKDOWN])
        yield from [f"- and {len(own) - _MOST_IN_MARKDOWN} more"] * (len(own) > _MOST_IN_MARKDOWN) + [""]


def _code(text: str) -> str:
    """Within a code span nothing is markup, a link or a mention. Its fence outruns the backticks in it."""
    text = escape_terminal(" ".join(text.split()))[:_MOST_CHARACTERS]
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"
