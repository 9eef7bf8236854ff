"""One machine's runs in order: what they leave known of each case, and what the latest one changes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import reduce
from itertools import pairwise
from statistics import median_low

from shardparity.reporting.changes import (
    Change,
    Kind,
    changes_between,
    environment_changes,
    in_order,
    noise_rises,
    ratio_rises,
)
from shardparity.results.result import Outcome, Result
from shardparity.results.run_file import Run

MOST_NIGHTS = 30
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Known:
    results: dict[str, Result] = field(default_factory=dict)
    """The latest run's. Where it was cut short, the runs before it fill in what it lacks."""
    failures: dict[str, tuple[Result, datetime]] = field(default_factory=dict)
    """Those that no pass has followed, each with its run's date."""

    def after(self, run: Run) -> "Known":
        own = {result.id: result for result in run.results}
        judged = {name: result for name, result in own.items() if not result.outcome.is_skip}
        failures = {name: each for name, each in self.failures.items() if name not in judged}
        failures |= {
            name: (result, run.started)
            for name, result in judged.items()
            if not result.expected and result.outcome is not Outcome.PASS
        }
        return Known(own if run.complete else self.results | own, failures)

    def missing_from(self, run: Run) -> set[str]:
        return (self.results.keys() | self.failures.keys()) - {result.id for result in run.results}


def by_series(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """The last nights of each, oldest first. Runs that began in the same second stay in the order given."""
    found: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.started):
        found.setdefault(run.series, []).append(run)
    return {label: found[label][-MOST_NIGHTS:] for label in sorted(found)}


def due(runs: Sequence[Run]) -> datetime:
    """By when there should be another run: after twice the usual interval, and two days at least."""
    intervals = [later.started - earlier.started for earlier, later in pairwise(runs)]
    return runs[-1].started + 2 * max(_DAY, median_low(intervals or [timedelta()]))


def is_misdated(run: Run) -> bool:
    """Such a run would stand as the latest, whatever came after it."""
    return run.started > datetime.now(UTC) + _DAY


def latest_changes(runs: Sequence[Run]) -> list[Change]:
    """With no earlier run, every failure is new."""
    *earlier, latest = runs[-MOST_NIGHTS:]
    known, tonight = reduce(Known.after, earlier, Known()), {result.id: result for result in latest.results}
    results, unseen = dict(known.results), []
    for name, (failure, date) in known.failures.items():
        if name in tonight and not tonight[name].outcome.is_skip:
            results[name] = failure
        elif results.get(name) is not failure:
            detail = f"{failure.outcome} on {date:%Y-%m-%d}, and no verdict since"
            unseen.append(Change(Kind.LAST_SEEN_FAILING, tonight.get(name, failure), detail))
    is_whole = not earlier or any(run.complete for run in earlier)
    before = replace(earlier[-1] if earlier else latest, results=list(results.values()), complete=is_whole)
    changes = [each for each in changes_between(before, latest) if earlier or each.kind is not Kind.ADDED]
    named = {each.result.id for each in changes if each.result and each.kind is not Kind.ADDED}
    for change in (*unseen, *_slow_creep(earlier, latest)):
        if change.result and change.result.id not in named:
            named.add(change.result.id)
            changes.append(change)
    return in_order(changes)


def _slow_creep(earlier: list[Run], latest: Run) -> Iterator[Change]:
    """A slow rise is within bounds from each night to the next, so each pass is held against the case's first."""
    alike = [run for run in earlier if all(line.startswith("commit") for line in environment_changes(run, latest))]
    first, first_alike, last = _passes(reversed(earlier)), _passes(reversed(alike)), _passes(earlier)

    def risen(result: Result) -> dict[str, str]:
        """A ratio has one limit in any environment, but error and noise do not."""
        found: dict[str, str] = {}
        for passes, rises in ((first, ratio_rises), (first_alike, noise_rises)):
            if result.id in passes:
                old, date = passes[result.id]
                found |= {name: f"{rise} since {date:%Y-%m-%d}" for name, rise in rises(old, result).items()}
        return found

    for result in (each for each in latest.results if each.outcome is Outcome.PASS):
        if now := risen(result):
            is_known = now.keys() <= risen(last[result.id][0]).keys()
            yield Change(Kind.STILL_HIGH if is_known else Kind.CREEPING, result, ", ".join(now.values()))


def _passes(runs: Iterable[Run]) -> dict[str, tuple[Result, datetime]]:
    """Of each case, the one that comes last in `runs`."""
    return {each.id: (each, run.started) for run in runs for each in run.results if each.outcome is Outcome.PASS}
