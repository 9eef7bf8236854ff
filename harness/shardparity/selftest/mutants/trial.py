"""Takes a host's mutants through its ordinary checks. They are told the parallelizer and its options alone."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from shardparity.cases.case import Case
from shardparity.cases.command import command_for
from shardparity.cases.spec import ModelSpec
from shardparity.config.settings import Settings
from shardparity.processes.pool import Pool
from shardparity.processes.postmortem import JobFailedError
from shardparity.processes.remote import Remote
from shardparity.results.result import Outcome, Result
from shardparity.run.runner import SETUP_SECONDS
from shardparity.run.session import Session
from shardparity.selftest.mutants.hosts import Host
from shardparity.selftest.mutants.mutant import BrokenMutantError, Mutant, Witnessed
from shardparity.system.errors import UsageError

if TYPE_CHECKING:
    from shardparity.selftest.mutants.drawing import MutantWorker

_DRAWING: "Remote[MutantWorker]" = Remote("shardparity.selftest.mutants.drawing:MutantWorker")
PARALLELIZER = "shardparity.selftest.mutants.parallelizer:split"


@dataclass
class Trial:
    drawn: Witnessed
    command: str
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def breakage(self) -> str | None:
        if self.drawn.is_broken:
            return self.drawn.witness
        name = BrokenMutantError.__name__
        return next((each.message for each in self.results.values() if name in each.message + each.details), None)

    @property
    def catch(self) -> Result | None:
        return None if self.breakage else next(filter(_catches, self.results.values()), None)


def _catches(result: Result) -> bool:
    """A busy machine can cause a timeout, so that counts only if something differed before it."""
    is_late_and_wrong = result.outcome is Outcome.TIMEOUT and bool(result.findings)
    return result.outcome in (Outcome.MISMATCH, Outcome.ERROR) or is_late_and_wrong


@dataclass
class Tried:
    host: Host
    trials: list[Trial]
    discarded: int
    controls: dict[str, Result] = field(default_factory=dict)
    """By case, the right split's results. A check that it does not pass is given no mutant."""


def open_session(host: Host, flags: dict[str, Any]) -> Session:
    own = {"parallelizer": PARALLELIZER, "plan": host.plan, "diagnosis": False}
    return Session(Settings.parse(flags | own, "selftest"), trusted=True)


def try_host(session: Session, host: Host, count: int, on_result: Callable[[Result], None]) -> Tried:
    cases = session.select(host.model).cases
    found, discarded = _draw(cases[0].spec, host, session.settings.seed, count)
    tried = Tried(host, [Trial(each, _command(cases, each.mutant)) for each in found], discarded)

    def run(case: Case) -> Result:
        on_result(result := session.run(case))
        return result

    # Check by check, since the reference keeps only its latest runs. At first, each gets its likeliest mutants.
    for is_first_round in (True, False):
        for case in cases:
            for trial in tried.trials:
                mutant = trial.drawn.mutant
                is_open = not (trial.catch or trial.breakage or case.id in trial.results)
                if is_open and (case.check == _likeliest_check(mutant) or not is_first_round):
                    if case.id not in tried.controls:
                        tried.controls[case.id] = run(case)
                    if tried.controls[case.id].outcome is Outcome.PASS:
                        trial.results[case.id] = run(replace(case, options=mutant.options))
    return tried


def _draw(spec: ModelSpec, host: Host, seed: int, count: int) -> tuple[list[Witnessed], int]:
    try:
        with Pool(["the witness process"]) as pool:
            return pool.run(_DRAWING, lambda worker: worker.draw(spec, host, seed, count), SETUP_SECONDS)[0]
    except JobFailedError as error:
        raise UsageError(f"cannot draw mutants of {host}: {error}; check the installation") from None


def _likeliest_check(mutant: Mutant) -> str:
    return "gradients" if mutant.needs_backward or {"mode=train", "frozen=something"} & {*mutant.when} else "forward"


def _command(cases: list[Case], mutant: Mutant) -> str:
    return command_for(replace(cases[0], options=mutant.options), dict.fromkeys(case.check for case in cases))
