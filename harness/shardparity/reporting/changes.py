"""What changed from one run to the next."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from shardparity.results.result import Outcome, Result
from shardparity.results.run_file import Run

Pair = tuple[Result, Result]
# The order of a sum alone moves a ratio near 1 by a factor of two or so.
_CREEP = 3.0
_SPREADS = 5.0
_LEAST_PAIRS = 8
_MAD_TO_DEVIATION = 1.4826


class Kind(StrEnum):
    NEW_FAILURE = "new failure"
    UNCOMPARED = "failing, with no earlier result"
    NO_VERDICT = "run with no verdict"
    VANISHED = "vanished"
    STOPPED = "stopped running"
    CREEPING = "creeping up"
    SLOWER = "slower"
    MORE_MEMORY = "more memory"
    STILL_FAILING = "still failing"
    LAST_SEEN_FAILING = "last seen failing"
    STILL_HIGH = "still high"
    FIXED = "fixed"
    ADDED = "added"

    @property
    def is_regression(self) -> bool:
        return self not in (Kind.STILL_FAILING, Kind.LAST_SEEN_FAILING, Kind.STILL_HIGH, Kind.FIXED, Kind.ADDED)


@dataclass(frozen=True)
class Change:
    kind: Kind
    result: Result | None
    """The newer one, if there is one. None for a change of the whole run."""
    detail: str


@dataclass(frozen=True)
class Measure:
    kind: Kind
    of: Callable[[Result], float | None]
    least_factor: float
    least_rise: float
    show: Callable[[float], str]


_MEASURES = (
    Measure(Kind.SLOWER, lambda result: result.cost.seconds if result.cost else None, 1.5, 1.0, lambda x: f"{x:.1f} s"),
    Measure(
        Kind.MORE_MEMORY,
        lambda result: result.cost.peak_bytes if result.cost else None,
        1.25,
        64 * 2**20,
        lambda x: f"{x / 2**20:.0f} MiB",
    ),
)


def changes_between(old: Run, new: Run) -> list[Change]:
    before, after = ({result.id: result for result in run.results} for run in (old, new))
    changes = [
        Change(Kind.VANISHED, result, f"was {result.outcome}") for name, result in before.items() if name not in after
    ]
    changes += filter(None, (_of_outcome(before.get(name), result, old.complete) for name, result in after.items()))
    if all(result.outcome.is_skip for result in new.results):
        changes.append(Change(Kind.NO_VERDICT, None, "every case was skipped" if after else "it has no results"))
    pairs = [(before[name], result) for name, result in after.items() if name in before]
    passing = [pair for pair in pairs if pair[0].outcome is pair[1].outcome is Outcome.PASS]
    changes += filter(None, (_creep(*pair) for pair in passing))
    # Time and memory mean nothing from one kind of hardware to another.
    for measure in _MEASURES if old.hardware == new.hardware else ():
        changes += _costlier(measure, passing)
    return in_order(changes)


def in_order(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: list(Kind).index(change.kind))


def environment_changes(old: Run, new: Run) -> list[str]:
    """A fact that an older release did not record is no change."""
    changed = {key: value for key, value in new.environment.items() if old.environment.get(key, value) != value}
    return [f"{key}: {old.environment[key]} to {value}" for key, value in changed.items()]


def _of_outcome(old: Result | None, new: Result, old_is_whole: bool) -> Change | None:
    detail = f"{new.outcome}: {new.message}" if new.message else str(new.outcome)
    had_failed = old is not None and not (old.outcome is Outcome.PASS or old.outcome.is_skip)
    if old and new.outcome.is_skip and not old.outcome.is_skip:
        return Change(Kind.STOPPED, new, detail)
    if had_failed and old and new.outcome is Outcome.PASS:
        return _of_a_pass_after(old, new)
    if not (new.expected or old or old_is_whole):
        return Change(Kind.UNCOMPARED, new, detail)
    if not new.expected:
        is_same = old and not old.expected and old.outcome is new.outcome and set(new.wrong) <= set(old.wrong)
        return Change(Kind.STILL_FAILING if is_same else Kind.NEW_FAILURE, new, detail)
    if old and old.outcome is Outcome.PASS and new.outcome is not Outcome.PASS:
        return Change(Kind.NEW_FAILURE, new, f"{detail} (listed as known)")
    is_added = old is None or (old.outcome.is_skip and not new.outcome.is_skip)
    return Change(Kind.ADDED, new, detail) if is_added else None


def _of_a_pass_after(failure: Result, new: Result) -> Change:
    """It is no fix if the call that failed has only been left out."""
    skipped = sorted(set(new.skip_calls) - set(failure.skip_calls))
    is_made = failure.findings and all(not each.call or each.call in new.calls for each in failure.findings)
    if skipped and not is_made:
        return Change(Kind.STOPPED, new, f"was {failure.outcome}, and passes without the calls {', '.join(skipped)}")
    return Change(Kind.FIXED, new, f"was {failure.outcome}" + ("" if new.expected else f"; {new.message}"))


def _creep(old: Result, new: Result) -> Change | None:
    rises = ratio_rises(old, new) | noise_rises(old, new)
    return Change(Kind.CREEPING, new, ", ".join(rises.values())) if rises else None


def ratio_rises(old: Result, new: Result) -> dict[str, str]:
    # Under a limit of 3, a ratio that had tripled would no longer pass.
    factor = min(_CREEP, math.sqrt(new.limit or _CREEP**2))
    # A ratio under 1 is within the noise, and no level to rise from.
    return _rise("ratio", old.ratio, new.ratio, factor, 1) | _rise(
        "device ratio", old.device_ratio, new.device_ratio, factor, 1
    )


def noise_rises(old: Result, new: Result) -> dict[str, str]:
    """Error and noise are the main output's, since the worst value is not the same one every time."""
    if not (old.main_noise and new.main_noise):
        return {}
    noise = _rise("noise", old.main_noise, new.main_noise, _CREEP, 0)
    return noise | _rise("error", old.main_error, new.main_error, _CREEP, old.main_noise)


def _rise(name: str, before: float | None, after: float | None, factor: float, floor: float) -> dict[str, str]:
    has_risen = before is not None and after is not None and after > factor * max(before, floor)
    return {name: f"{name} {before:.3g} to {after:.3g}"} if has_risen else {}


def _costlier(measure: Measure, pairs: list[Pair]) -> Iterator[Change]:
    """The spread is that of all the cases' own factors between the two runs."""
    known = [(new, before, after) for old, new in pairs if (before := measure.of(old)) and (after := measure.of(new))]
    logs = [math.log(after / before) for _, before, after in known]
    if len(logs) < _LEAST_PAIRS:
        return
    usual = statistics.median(logs)
    spread = _MAD_TO_DEVIATION * statistics.median(abs(each - usual) for each in logs)
    rise = sum(after - before for _, before, after in known)
    if (
        usual > max(math.log(measure.least_factor), _SPREADS * spread / math.sqrt(len(logs)))
        and rise > measure.least_rise
    ):
        yield Change(measure.kind, None, f"the median case takes {math.exp(usual):.1f} times as much")
    bar = max(usual, 0) + max(math.log(measure.least_factor), _SPREADS * spread)
    for (result, before, after), factor in zip(known, logs, strict=True):
        if factor > bar and after - before > measure.least_rise:
            yield Change(measure.kind, result, f"{measure.show(before)} to {measure.show(after)}")
