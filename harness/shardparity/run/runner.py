"""Takes one case from the unsplit model, through the ranks, to its result."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardparity.cases.case import Case
from shardparity.cases.lookahead import RANKS_DONE, Lookahead
from shardparity.cases.progress import Passes
from shardparity.cases.spec import ModelSpec, explained
from shardparity.config.call_kinds import NO_CALL, MarkedCall, marked_call
from shardparity.config.parallelizers import Abilities, is_trusted
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.processes.cluster import Cluster
from shardparity.processes.leases import first_device, leasing
from shardparity.processes.pool import Answer, Pool, start_here
from shardparity.processes.postmortem import JobFailedError
from shardparity.processes.remote import Remote, Served
from shardparity.results.result import Failure, Finding, Outcome, Result, Verdict
from shardparity.results.sources import Sources
from shardparity.run.references import References, settle
from shardparity.system.cleanup import new_folder, remove_folder, temporary_folder
from shardparity.system.errors import MissingError, PlanError, UnavailableError, UnsupportedError, UsageError, one_line
from shardparity.system.importing import registering_modules
from shardparity.system.memory import free_memory
from shardparity.system.pickling import Pickled
from shardparity.workers import CATALOG, PARALLELIZER, RANK, REFERENCE

if TYPE_CHECKING:
    from shardparity.workers.messages import RankInputs
    from shardparity.workers.parallelizer import ParallelizerWorker

    Inputs = Pickled[RankInputs]

# Downloading, loading and the unsplit model's runs are not what the user's timeout is about.
SETUP_SECONDS = 3600
# Nor is importing a large library, but that must not hang for an hour.
IMPORT_SECONDS = 120
_ABOUT_SHAPES = re.compile(r"divisible|divide|multiple|shape|size|length|seq|assert .*%", re.IGNORECASE)
_ASSERTION = re.compile(r"^ +assert .*", re.MULTILINE)
LEAST_RANK_BYTES = 100 * 2**20


class Runner:
    def __init__(self, settings: Settings, cluster: Cluster | None = None, trusted: bool = False) -> None:
        self._settings, self._cluster = settings, cluster
        self._registering = registering_modules()
        self._setup_seconds = max(SETUP_SECONDS, settings.timeout)
        # Warm ranks cannot undo a third party's patches, so its code runs only in processes forked for it.
        has_other_code = settings.imports or self._registering or settings.hub_kernels or settings.training.functions
        self._trusted = (trusted or is_trusted(settings.parallelizer)) and not has_other_code
        self.sources = Sources()
        self._references = References(cluster.launch.device if cluster else None, self._setup_seconds, self.sources)
        self.catalog, self._reference = CATALOG.proxy(self._references.ask), REFERENCE.proxy(self._references.ask)
        self._ranks: Pool | None = None
        self._has_loaded = False
        self._reasons: dict[tuple[ModelSpec, Plan], str | None] = {}
        self._weights_of: ModelSpec | None = None
        self._weights_folder: Path | None = None

    def look_ahead(self, cases: list[Case]) -> None:
        """Lets idle workers begin on later cases. Not on an accelerator, where that would disturb the timed case."""
        is_wanted = self.environment["device"] == "cpu" and not self._cluster
        self._references.ahead = Lookahead(cases if is_wanted else ())

    @cached_property
    def environment(self) -> dict[str, Any]:
        return self.catalog.environment(self._settings)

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

    def try_a_collective(self, size: int) -> list[tuple[str, str, bool]]:
        with self._ranks_for(size) as ranks:
            return ranks.run(RANK, lambda rank: rank.try_a_collective(self._settings.device), self._settings.timeout)

    @cached_property
    def abilities(self) -> Abilities:
        return self._ask_parallelizer(lambda worker: worker.abilities(self._settings.parallelizer))

    def multiples(self, plan: Plan) -> dict[str, int]:
        return self._ask_parallelizer(lambda worker: worker.multiples(plan))

    def with_weights_folder(self, case: Case) -> Case:
        """One checkpoint at a time has a folder."""
        if not case.spec.is_checkpoint:
            return case
        if case.spec != self._weights_of:
            self._remove_weights()
            self._weights_of, self._weights_folder = case.spec, new_folder()
        return replace(case, weights_folder=self._weights_folder)

    def passes(self) -> Passes:
        """Of the case in hand. Another thread may ask."""
        return Passes.read(self._weights_folder)

    def _remove_weights(self) -> None:
        if self._weights_folder:
            self._references.close()
            remove_folder(self._weights_folder)
        self._weights_of = self._weights_folder = None

    def run(self, case: Case) -> Result:
        began = time.monotonic()
        Passes().write(case.weights_folder)
        try:
            with self._leased(case.plan.world_size):
                verdict = self._verdict(case)
        except (UnavailableError, UnsupportedError, JobFailedError) as error:
            verdict = _failure(case, error).verdict()
        except PlanError as error:
            # The full profile chooses its own plans, and must go on where a model is too small for one.
            if case.settings.profile != "full" or case.settings.plan.names_mesh or case.settings.plan.options:
                raise UsageError(f"{case.spec}: {error}") from None
            verdict = _failure(case, UnsupportedError(str(error))).verdict()
        # A checkpoint's later checks use the runs of its earlier ones, so its reference lasts until the next model.
        if not case.spec.is_checkpoint:
            self._references.close_if_grown()
        return Result.of(case, verdict, time.monotonic() - began)

    def _verdict(self, case: Case) -> Verdict:
        self._references.turn_to(case)
        if reason := self._declined(case):
            raise UnsupportedError(reason)
        with temporary_folder() as parts:
            inputs = self._reference.run_unsplit(case)
            self._references.work_ahead(case, parts)
            try:
                reports = self.on_ranks(RANK, lambda rank: rank.observe(case, parts), case, inputs)
            except (JobFailedError, MissingError, UnsupportedError) as error:
                return self._reference.verdict_after(case, _failure(case, error, marked_call(parts)), parts)
            with contextlib.suppress(OSError):
                (parts / RANKS_DONE).touch()
            if (following := self._references.ahead.model_after(case)) and self._ranks and self._ranks.size:
                self._ranks.begin(RANK, lambda rank: rank.build_ahead(following))
            return self._reference.verdict(case, reports)

    def on_ranks(
        self, worker: Remote[Served], call: Callable[[Served], Answer], case: Case, inputs: "Inputs | None" = None
    ) -> list[Answer]:
        """Makes a call on ranks that have been prepared for the case."""
        given = inputs or self._reference.run_unsplit(case)
        with self._ranks_for(case.plan.world_size) as ranks:
            self._load_parallelizer(ranks, RANK)
            ranks.run(RANK, lambda rank: rank.prepare(case, given), self._setup_seconds)
            return ranks.run(worker, call, self._settings.timeout)

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._references.close()
        self._remove_weights()

    def diagnose(self, case: Case, result: Result) -> Result:
        """Runs the case again with every module traced. Whatever comes of that, the verdict stands."""
        if result.diagnosis is None:
            return result
        try:
            extent = self._reference.extent_to_trace(case, result.findings)
            traces = self.on_ranks(RANK, lambda rank: rank.trace(extent), case)
            found = self._reference.diagnosis(case, result.diagnosis, extent, traces)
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
            code = self._ask_parallelizer(lambda worker: worker.splitting_code(case))
            script = self._reference.write_script(case, result, code, folder)
        except (JobFailedError, UnavailableError, UsageError) as error:
            return result.model_copy(update={"notes": [*result.notes, f"no script was written: {error}"]})
        return result.model_copy(update={"script": script})

    def _declined(self, case: Case) -> str | None:
        if case.check in self.abilities.unsupported_checks or "declines" not in case.methods:
            return self.abilities.unsupported_checks.get(case.check)
        if (key := (case.spec, case.plan)) not in self._reasons:
            self._reasons[key] = self._reference.declines(case) if self._trusted else self._ask_if_declined(case)
        return self._reasons[key]

    def _ask_if_declined(self, case: Case) -> str | None:
        with self._asking() as pool:
            pool.run(PARALLELIZER, lambda worker: worker.build_model(case), self._setup_seconds)
            return pool.run(PARALLELIZER, lambda worker: worker.declines(case.plan), self._settings.timeout)[0]

    def _ask_parallelizer(self, call: Callable[["ParallelizerWorker"], Answer]) -> Answer:
        with self._asking() as pool:
            return pool.run(PARALLELIZER, call, self._setup_seconds)[0]

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Pool]:
        if self._trusted:
            yield self._load_parallelizer(self._references.current, PARALLELIZER)
            return
        names = ["the process that asks the parallelizer"]
        with Pool(names, memory=self._settings.rank_memory, sources=self.sources) as scratch:
            yield self._load_parallelizer(scratch, PARALLELIZER)

    def _load_parallelizer(self, pool: Pool, worker: Remote["ParallelizerWorker"]) -> Pool:
        seconds = self._setup_seconds if self._trusted else max(IMPORT_SECONDS, self._settings.timeout)
        pool.run(worker, lambda each: each.load(self._settings, self._registering, self._has_loaded), seconds)
        self._has_loaded = True
        return pool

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
            start, names = (
                self._cluster.start if self._cluster else start_here,
                [f"rank {rank}" for rank in range(size)],
            )
            self._ranks = Pool(names, start, self._first_device(size), self._settings.rank_memory, self.sources)
            meeting = (self._ranks.folder, size, self._settings.device, bool(self._cluster))
            self._ranks.run(RANK, lambda rank: rank.connect(*meeting), self._setup_seconds)
        try:
            yield self._ranks
        finally:
            if not self._trusted:
                self._ranks.close()


def _about_multiples(case: Case, error: JobFailedError) -> str:
    """A split along the sequence mostly takes only some lengths, and the usual one is odd."""
    degree = math.prod(case.plan.degrees[axis] for axis in case.plan.further_axes) * case.plan.tp
    is_open = degree > 1 and case.settings.length_multiple == 1 and not is_trusted(case.settings.parallelizer)
    # An abort gives its reason in the output alone, and a bare assertion in its line of code.
    said = [error.details] if "SIGABRT" in str(error) else _ASSERTION.findall(error.details)
    if not (is_open and str(error).startswith("rank") and any(map(_ABOUT_SHAPES.search, [str(error), *said]))):
        return ""
    return f". If the split takes only some lengths, add --length-multiple {degree}, or {2 * degree} for zigzag order"


def _failure(case: Case, error: Exception, call: MarkedCall = NO_CALL) -> Failure:
    if isinstance(error, JobFailedError):
        advice = "" if call.is_varied else _about_multiples(case, error)
        return Failure(error.outcome, f"{error}{advice}", error.details, call=call)
    if isinstance(error, MissingError):
        missing = Finding(value=error.value, rank=error.rank, message=error.message)
        return Failure(Outcome.MISMATCH, str(missing), missing=missing, call=call)
    if isinstance(error, UnavailableError):
        return Failure(Outcome.UNAVAILABLE, explained(case.spec, str(error)))
    return Failure(Outcome.UNSUPPORTED, str(error))
