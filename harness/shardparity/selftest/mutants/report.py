"""Runs every host's mutants, lists those that survive, and sums up."""

import re
from collections import Counter
from typing import Any

from rich.console import Console

from shardparity.config.base import FLAGS
from shardparity.config.flags import given
from shardparity.config.settings import Settings
from shardparity.reporting.text import environment_line, explanation, say
from shardparity.results.recording import Recording
from shardparity.results.result import Outcome, Result
from shardparity.selftest.mutants.hosts import share_out
from shardparity.selftest.mutants.trial import Trial, Tried, open_session, try_host
from shardparity.selftest.report import DEFAULT_TIMEOUT
from shardparity.system.errors import UsageError

MOST_MUTANTS = 10_000
_LEAST_PERCENT_CAUGHT = 99
_ROW = "{:<9} {:>8} {:>7} {:>9} {:>7} {:>10}"


def run_mutants(console: Console, count: str, flags: dict[str, Any], recording: Recording | None) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", count.strip()) and 1 <= int(count) <= MOST_MUTANTS):
        raise UsageError(f"--mutants: {count!r:.40} is no number from 1 to {MOST_MUTANTS}; give one, such as 500")
    flags = {"timeout": DEFAULT_TIMEOUT} | given(flags)
    settings = Settings.parse(flags, FLAGS)
    if settings.dtype != "float32":
        raise UsageError("--mutants counts every fault beyond the rounding of float32; drop --dtype")
    hosts: list[Tried] = []

    def keep(result: Result) -> None:
        if recording:
            recording.add(result)

    for host, share in share_out(int(count)):
        with open_session(host, flags) as session, console.status(f"{share} mutants of {host}"):
            if not hosts:
                say(console, environment_line(session.environment, settings.dtype, settings.seed))
            if recording:
                recording.run.environment = session.environment
            hosts.append(try_host(session, host, share, keep))
        _print_host(console, hosts[-1])
    if recording:
        recording.run.complete = True
    return conclude(console, hosts)


def _print_host(console: Console, tried: Tried) -> None:
    caught = sum(bool(trial.catch) for trial in tried.trials)
    say(console, f"\n{tried.host}: caught {caught} of {len(tried.trials)}", "bold")
    for control in tried.controls.values():
        if control.outcome is not Outcome.PASS:
            said = f"{control.check} is left out, since without a fault it gives {control.outcome}"
            say(console, f"{said}: {explanation(control)}", "yellow")
    for trial in tried.trials:
        if not trial.catch:
            _print_survivor(console, trial)


def _print_survivor(console: Console, trial: Trial) -> None:
    say(console, f"broken, since its own code raised: {trial.breakage}" if trial.breakage else "survived", "bold red")
    outcomes = ", ".join(f"{result.check} {result.outcome}" for result in trial.results.values())
    lines = {"witness": trial.drawn.witness, "checks": outcomes or "none", "repeat with": trial.command}
    for label, text in (trial.drawn.mutant.in_words | lines).items():
        say(console, f"  {label + ':':<12} {text}")


def conclude(console: Console, hosts: list[Tried]) -> int:
    say(console, "\n" + _ROW.format("kind", "mutants", "caught", "survived", "broken", "discarded"), "bold")
    for kind in dict.fromkeys(tried.host.kind for tried in hosts):
        say(console, _row(kind, [tried for tried in hosts if tried.host.kind == kind]))
    say(console, _row("all", hosts))
    trials = [trial for tried in hosts for trial in tried.trials]
    catches = Counter(f"{trial.catch.check} {trial.catch.outcome}" for trial in trials if trial.catch)
    if catches:
        say(console, "\nfirst caught by: " + ", ".join(f"{how} {number}" for how, number in catches.most_common()))
    caught = catches.total()
    is_sound = 100 * caught >= _LEAST_PERCENT_CAUGHT * len(trials)
    # Rounded down, so that a failing share never reads as the least that passes.
    share = f"{1000 * caught // len(trials) / 10:g}%"
    said = f"shardparity caught {caught} of {len(trials)} mutants ({share}); {_LEAST_PERCENT_CAUGHT}% are needed"
    say(console, said, "bold green" if is_sound else "bold red")
    return 0 if is_sound else 1


def _row(name: str, hosts: list[Tried]) -> str:
    trials = [trial for tried in hosts for trial in tried.trials]
    caught, broken = sum(bool(trial.catch) for trial in trials), sum(bool(trial.breakage) for trial in trials)
    discarded = sum(tried.discarded for tried in hosts)
    return _ROW.format(name, len(trials), caught, len(trials) - caught - broken, broken, discarded)
