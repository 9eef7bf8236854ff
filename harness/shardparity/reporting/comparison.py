"""The changes between runs, for the terminal and as Markdown."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby

from shardparity.reporting.changes import Change, Kind, environment_changes
from shardparity.reporting.series import by_series, due, is_misdated, latest_changes
from shardparity.reporting.text import escape_terminal, headline, tally
from shardparity.results.run_file import Run

# A job summary may not be larger than 1 MiB.
_MOST_IN_MARKDOWN = 50
_MOST_CHARACTERS = 300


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


def markdown(runs: Sequence[Run]) -> str:
    return "\n".join(line for label, own in by_series(runs).items() for line in _section(label, own)) + "\n"


def _section(label: str, runs: list[Run]) -> Iterator[str]:
    latest, changes = runs[-1], latest_changes(runs)
    since = f"Since {runs[-2].started:%Y-%m-%d %H:%M} UTC" if len(runs) > 1 else "With no earlier run"
    cut = "" if latest.complete else " The run was cut short."
    yield from (f"## shardparity on {_code(label)}", "")
    if (now := datetime.now(UTC)) > due(runs):
        yield from (f"There has been no run for {(now - latest.started).days} days. This is of the last one.", "")
    if is_misdated(latest):
        yield from (f"The last run is dated {latest.started:%Y-%m-%d}, in the future, and hides any later one.", "")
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
