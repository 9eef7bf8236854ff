"""Runs the trials, and prints each as it ends."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from shardparity.config.base import FLAGS
from shardparity.config.flags import given
from shardparity.config.settings import Settings
from shardparity.reporting.text import environment_line, escape_terminal, explanation, say
from shardparity.results.recording import Recording
from shardparity.selftest.faults import planted_faults
from shardparity.selftest.trial import Bench, Trial

# Each planted hang costs this long.
DEFAULT_TIMEOUT = 60
_LEAST_SHARE_NAMED = 0.9
_ROW = "{:<29} {:<22} {:<22} {:<12} {}"


def run_selftest(console: Console, names: Sequence[str], flags: dict[str, Any], recording: Recording | None) -> int:
    flags = {"timeout": DEFAULT_TIMEOUT} | given(flags)
    settings, faults = Settings.parse(flags, FLAGS), planted_faults(names)
    bench, trials = Bench(flags), list[Trial]()
    for fault in faults:
        with console.status(fault.name):
            trials.append(bench.try_fault(fault))
        if len(trials) == 1:
            console.print(Text(escape_terminal(environment_line(bench.environment, settings.dtype, settings.seed))))
            console.print(_ROW.format("fault", "report", "shardparity", "allclose", "named"), style="bold")
        _print_row(console, trials[-1])
        if recording:
            recording.run.environment = bench.environment
            for result in trials[-1].results:
                recording.add(result)
    if recording:
        recording.run.complete = True
    return _conclude(console, trials)


def are_enough_named(rightly: Sequence[bool]) -> bool:
    return sum(rightly) >= _LEAST_SHARE_NAMED * len(rightly)


def _print_row(console: Console, trial: Trial) -> None:
    last, fault = trial.results[-1], trial.fault
    verdict = {"caught": f"{last.check} {last.outcome}", "excused": "missed"}.get(trial.verdict, trial.verdict)
    named = ""
    if trial.is_caught and fault.names:
        named = f"{'right' if trial.is_named_rightly else 'WRONG'}: {trial.named or 'nothing'}"
    row = _ROW.format(
        fault.name, fault.report, verdict, trial.allclose, f"({fault.faint})" if trial.is_excused else named
    )
    style = "" if trial.is_caught else "yellow" if trial.is_excused else "bold red"
    say(console, row.rstrip(), style)
    if trial.is_broken:
        say(console, f"  the planted code did not run: {explanation(last)}")
    elif trial.control and not trial.is_caught:
        say(console, f"  without the fault, {trial.control.outcome}: {explanation(trial.control)}")


def _conclude(console: Console, trials: list[Trial]) -> int:
    caught = [trial for trial in trials if trial.is_caught]
    named = [trial.is_named_rightly for trial in caught if trial.fault.names]
    usual = [trial.allclose for trial in trials]
    is_sound = all(trial.is_caught or trial.is_excused for trial in trials) and are_enough_named(named)
    naming = f"named the right module or parameter for {sum(named)} of the {len(named)} that have one"
    style = "bold green" if is_sound else "bold red"
    say(console, f"\nshardparity caught {len(caught)} of {len(trials)}, and {naming}", style)
    alarms = f", and failed the right split for {usual.count('false alarm')}" if "false alarm" in usual else ""
    say(console, f"a plain allclose(atol=1e-5) forward test caught {usual.count('caught')}{alarms}")
    return 0 if is_sound else 1
