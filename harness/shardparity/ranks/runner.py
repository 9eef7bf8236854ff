"""Takes one case from the unsplit control, through the ranks, to its result."""

import contextlib
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from shardparity.core.abilities import Abilities
from shardparity.core.calls import MarkedCall, marked_call
from shardparity.core.case import Case
from shardparity.core.errors import MissingError, PlanError, UnavailableError, UnsupportedError, UsageError, one_line
from shardparity.core.importing import registering_modules
from shardparity.core.leftovers import temporary_folder
from shardparity.core.memory import free_memory
from shardparity.core.obstacles import explained
from shardparity.core.plan import Plan
from shardparity.core.results import Finding, Outcome, Result, Verdict
from shardparity.core.settings import Settings
from shardparity.core.sources import Sources
from shardparity.core.spec import ModelSpec
from shardparity.ranks.cluster import Cluster
from shardparity.ranks.leases import first_device, leasing
from shardparity.ranks.lookahead import RANKS_DONE, Lookahead
from shardparity.ranks.pool import Pool, start_here
from shardparity.ranks.postmortem import JobFailedError
from shardparity.ranks.references import References, settle

# Downloading, loading and the unsplit control are not what the user's timeout is about.
SETUP_SECONDS = 3600
# Nor is importing a large library, but that must not hang for an hour.
IMPORT_SECONDS = 120
LEAST_RANK_BYTES = 100 * 2**20


class Runner:
    def __init__(self, settings: Settings, cluster: Cluster | None = None, trusted: bool = False) -> None:
        self._settings, self._cluster = settings, cluster
        self._registering = registering_modules()
        self._setup_seconds = max(SETUP_SECONDS, settings.timeout)
        # Warm ranks cannot undo a third party's patches, so its code runs only in processes forked for it.
        has_other_code = settings.imports or self._registering or settings.hub_kernels
        self._trusted = (trusted or settings.parallelizer == "builtin") and not has_other_code
        self.sources = Sources()
        self._references = References(cluster.launch.device if cluster else None, self._setup_seconds, self.sources)
        self._ranks: Pool | None = None
        self._has_loaded = False
        self._reasons: dict[tuple[ModelSpec, Plan], str | None] = {}

    def ask(self, job: str, *arguments: Any) -> Any:
        """Runs a job in the reference process, which spares the main process from importing torch."""
        return self._references.current.run(job, *arguments, timeout=self._setup_seconds)[0]

    def look_ahead(self, cases: list[Case]) -> None:
        """On the CPU alone. On an accelerator, the unsplit model would compute beside the case that is being timed."""
        is_wanted = self.environment["device"] == "cpu" and not self._cluster
        self._references.ahead = Lookahead(cases if is_wanted else ())

    @cached_property
    def environment(self) -> dict[str, Any]:
        answer: dict[str, Any] = self.ask(".ranks.jobs.environment:environment", self._settings)
        return answer

    def require_ranks(self, cases: list[Case]) -> None:
        largest = max((case.plan for case in cases), key=lambda plan: plan.world_size, default=Plan())
        if self._cluster and largest.world_size > (given := self._cluster.launch.size):
            raise UsageError(
                f"the plan {largest} needs {largest.world_size} ranks, and the launcher gave {given}; launch more"
            )
        if not self._cluster and largest.world_size > (most := max(8, free_memory() // LEAST_RANK_BYTES)):
            raise UsageError(
                f"the plan {largest} needs {largest.world_size} ranks, and this machine has memory for {most} at most; "
                "use smaller degrees, or several machines"
            )

    def try_a_collective(self, size: int) -> list[Any]:
        with self._ranks_for(size) as ranks:
            return ranks.run(".ranks.jobs.doctor:collective", self._settings.device, timeout=self._settings.timeout)

    @cached_property
    def abilities(self) -> Abilities:
        answer: Abilities = self._ask_parallelizer(".ranks.jobs.setup:abilities", self._settings)
        return answer

    def run(self, case: Case) -> Result:
        began = time.monotonic()
        try:
            with self._leased(case.plan.world_size):
                verdict = self._decide(case)
        except UnavailableError as error:
            verdict = Verdict(outcome=Outcome.UNAVAILABLE, message=explained(case.spec, str(error)))
        except UnsupportedError as error:
            verdict = Verdict(outcome=Outcome.UNSUPPORTED, message=str(error))
        except JobFailedError as error:
            verdict = Verdict(outcome=error.outcome, message=str(error), details=error.details)
        except PlanError as error:
            raise UsageError(f"{case.spec}: {error}") from None
        self._references.close_if_grown()
        return Result.of(case, verdict, time.monotonic() - began)

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._references.close()

    def diagnose(self, case: Case, result: Result) -> Result:
        """Runs the case again with every module traced. Whatever comes of that, the verdict stands."""
        if result.diagnosis is None:
            return result
        try:
            parts = self.ask(".ranks.jobs.reference:parts_to_examine", case, result.findings)
            answers = self.on_ranks(".ranks.jobs.twin:examine", case, parts)
            found = self.ask(".ranks.jobs.reference:diagnosis", case, result.diagnosis, parts, answers)
        except (JobFailedError, MissingError, UnavailableError, UnsupportedError, UsageError) as error:
            note = f"no module is named, since the traced run failed: {one_line(error, 200)}"
            return result.model_copy(update={"notes": [*result.notes, note]})
        return result.model_copy(update={"diagnosis": found})

    def write_script(self, case: Case, result: Result) -> Result:
        """Into a folder of its own, which the case's id decides."""
        folder = Path(self._settings.repro or ".").expanduser() / case.file_name
        try:
            if not result.command:
                raise UsageError("a script needs the model and the parallelizer by name")
            code = self._ask_parallelizer(".ranks.jobs.repro:splitting_code", case)
            script = self.ask(".ranks.jobs.repro:write", case, result, code, folder)
        except (JobFailedError, UnavailableError, UsageError) as error:
            return result.model_copy(update={"notes": [*result.notes, f"no script was written: {error}"]})
        return result.model_copy(update={"script": script})

    def _decide(self, case: Case) -> Verdict:
        self._references.turn_to(case)
        if reason := self._declined(case):
            return Verdict(outcome=Outcome.UNSUPPORTED, message=reason)
        with temporary_folder() as parts:
            briefing = self.ask(".ranks.jobs.reference:control", case)
            self._references.work_ahead(case, parts)
            try:
                answers = self.on_ranks(".ranks.jobs.twin:observe", case, parts, briefing)
            except (JobFailedError, MissingError, UnsupportedError) as error:
                so_far = self.ask(".ranks.jobs.reference:verdict_so_far", case, parts)
                return _cut_short(error, so_far, marked_call(parts))
            with contextlib.suppress(OSError):
                (parts / RANKS_DONE).touch()
            if (following := self._references.ahead.model_after(case)) and self._ranks and self._ranks.size:
                self._ranks.begin(".ranks.jobs.ahead:model", following)
            verdict: Verdict = self.ask(".ranks.jobs.reference:verdict", case, answers)
            return verdict

    def on_ranks(self, job: str, case: Case, argument: Any, briefing: bytes | None = None) -> list[Any]:
        """Runs a job on ranks that have been prepared for the case."""
        briefing = briefing or self.ask(".ranks.jobs.reference:control", case)
        with self._ranks_for(case.plan.world_size) as ranks:
            self._load_parallelizer(ranks)
            ranks.run(".ranks.jobs.twin:prepare", case, briefing, self._registering, timeout=self._setup_seconds)
            return ranks.run(job, case, argument, timeout=self._settings.timeout)

    def _declined(self, case: Case) -> str | None:
        if case.check in self.abilities.unsupported_checks or "declines" not in case.methods:
            return self.abilities.unsupported_checks.get(case.check)
        if (case.spec, case.plan) not in self._reasons:
            with self._asking() as pool:
                pool.run(".ranks.jobs.declining:prepare", case, self._registering, timeout=self._setup_seconds)
                seconds = self._setup_seconds if self._trusted else self._settings.timeout
                (self._reasons[case.spec, case.plan],) = pool.run(".ranks.jobs.declining:ask", timeout=seconds)
        return self._reasons[case.spec, case.plan]

    def _ask_parallelizer(self, job: str, argument: Any) -> Any:
        with self._asking() as pool:
            return pool.run(job, argument, self._registering, timeout=self._setup_seconds)[0]

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Pool]:
        if self._trusted:
            yield self._references.current
            return
        with Pool(
            ["the process that asks the parallelizer"], memory=self._settings.rank_memory, sources=self.sources
        ) as scratch:
            self._load_parallelizer(scratch)
            yield scratch

    def _load_parallelizer(self, pool: Pool) -> None:
        if not self._trusted:
            seconds = max(IMPORT_SECONDS, self._settings.timeout)
            pool.run(".ranks.jobs.setup:load", self._settings, self._registering, self._has_loaded, timeout=seconds)
            self._has_loaded = True

    def _first_device(self, size: int) -> int | None:
        return None if self.environment["device"] == "cpu" else first_device(size, len(self.environment["devices"]))

    def _leased(self, size: int) -> contextlib.AbstractContextManager[None]:
        """The unsplit model runs on the first of the case's devices."""
        first = self._first_device(size)
        if first is not None:
            self._references.move_to(first)
        return leasing(first, size, len(self.environment["devices"]))

    @contextlib.contextmanager
    def _ranks_for(self, size: int) -> Iterator[Pool]:
        if self._ranks:
            settle(self._ranks, self._setup_seconds)
        if not (self._ranks and self._ranks.size == size and self._ranks.is_fit()):
            if self._ranks:
                self._ranks.close()
            start, job = (self._cluster.start, "connect_machines") if self._cluster else (start_here, "connect")
            names = [f"rank {rank}" for rank in range(size)]
            self._ranks = Pool(names, start, self._first_device(size), self._settings.rank_memory, self.sources)
            folder, device = str(self._ranks.folder), self._settings.device
            self._ranks.run(f".ranks.jobs.joining:{job}", folder, size, device, timeout=self._setup_seconds)
        try:
            yield self._ranks
        finally:
            if not self._trusted:
                self._ranks.close()


def _cut_short(
    error: JobFailedError | MissingError | UnsupportedError, so_far: Verdict | None, call: MarkedCall
) -> Verdict:
    """What differed before the ranks failed is reported too, so that one fault does not mask another."""
    if isinstance(error, UnsupportedError):
        return so_far or Verdict(outcome=Outcome.UNSUPPORTED, message=str(error))
    if isinstance(error, MissingError):
        missing = Finding(value=error.value, rank=error.rank, message=error.message)
        verdict = so_far or Verdict(outcome=Outcome.MISMATCH, message=f"{missing}{call}")
        return verdict.model_copy(
            update={"findings": [*verdict.findings, missing], "wrong": [*verdict.wrong, error.value]}
        )
    if so_far and call.is_varied:
        # The split may not be meant for this call, and advice to skip it must not stand in for a wrong value.
        message = f"{so_far.message}. Later, {error} [call: {call.words}]"
        wrong = [*so_far.wrong, error.outcome.value]
        return so_far.model_copy(update={"message": message, "wrong": wrong, "details": error.details})
    failure = Verdict(outcome=error.outcome, message=f"{error}{call}", details=error.details)
    return so_far.model_copy(update=failure.model_dump(exclude_unset=True)) if so_far else failure
