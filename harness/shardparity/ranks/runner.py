"""Takes one case from the unsplit control, through the ranks, to its result."""

import contextlib
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from shardparity.core.case import Case
from shardparity.core.errors import PlanError, UnavailableError, UnsupportedError, UsageError
from shardparity.core.importing import registering_modules
from shardparity.core.results import Outcome, Result, Verdict
from shardparity.core.settings import Settings
from shardparity.ranks.pool import Pool
from shardparity.ranks.postmortem import JobFailedError

# Downloading, loading and the unsplit control are not what the user's timeout is about.
SETUP_SECONDS = 3600


class Runner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._registering = registering_modules()
        self._setup_seconds = max(SETUP_SECONDS, settings.timeout)
        # Warm ranks cannot undo a third party's patches, so its code runs only in processes forked for it.
        self._trusted = settings.parallelizer == "builtin" and not (settings.imports or self._registering)
        self._reference: Pool | None = None
        self._ranks: Pool | None = None

    def ask(self, job: str, *arguments: Any) -> Any:
        """Runs a job in the reference process, which spares the main process from importing torch."""
        if not (self._reference and self._reference.size):
            self._reference = Pool(["the reference process"])
        return self._reference.run(job, *arguments, timeout=self._setup_seconds)[0]

    @property
    def lacking(self) -> dict[str, str]:
        """For each check that the parallelizer cannot take, the method that it would need."""
        return self._abilities[0]

    def run(self, case: Case) -> Result:
        began = time.monotonic()
        try:
            verdict = self._decide(case)
        except UnavailableError as error:
            verdict = Verdict(outcome=Outcome.UNAVAILABLE, message=str(error))
        except UnsupportedError as error:
            verdict = Verdict(outcome=Outcome.UNSUPPORTED, message=str(error))
        except JobFailedError as error:
            verdict = Verdict(outcome=error.outcome, message=str(error), details=error.details)
        except PlanError as error:
            raise UsageError(f"{case.spec}: {error}") from None
        if self._reference and not self._reference.is_fit():
            self._reference.close()
        return Result.of(case, verdict, time.monotonic() - began)

    def close(self) -> None:
        for pool in (self._ranks, self._reference):
            if pool:
                pool.close()

    def _decide(self, case: Case) -> Verdict:
        if reason := self._declined(case):
            return Verdict(outcome=Outcome.UNSUPPORTED, message=reason)
        briefing = self.ask(".ranks.jobs.reference:control", case)
        with self._ranks_for(case) as ranks:
            ranks.run(".ranks.jobs.twin:prepare", case, briefing, self._registering, timeout=self._setup_seconds)
            answers = ranks.run(".ranks.jobs.twin:observe", case, timeout=self._settings.timeout)
        verdict: Verdict = self.ask(".ranks.jobs.reference:verdict", case, answers)
        return verdict

    def _declined(self, case: Case) -> str | None:
        lacking, may_decline = self._abilities
        if case.check in lacking:
            return f"{case.check} needs {lacking[case.check]}(), which {self._settings.parallelizer} lacks"
        if not may_decline:
            return None
        reason: str | None = self._ask_parallelizer(".ranks.jobs.reference:declined", case)
        return reason

    @cached_property
    def _abilities(self) -> tuple[dict[str, str], bool]:
        answer: tuple[dict[str, str], bool] = self._ask_parallelizer(".ranks.jobs.setup:abilities", self._settings)
        return answer

    def _ask_parallelizer(self, job: str, argument: Any) -> Any:
        if self._trusted:
            return self.ask(job, argument, self._registering)
        with Pool(["the process that asks the parallelizer"]) as scratch:
            return scratch.run(job, argument, self._registering, timeout=self._setup_seconds)[0]

    @contextlib.contextmanager
    def _ranks_for(self, case: Case) -> Iterator[Pool]:
        size = case.plan.world_size
        if not (self._ranks and self._ranks.size == size and self._ranks.is_fit()):
            if self._ranks:
                self._ranks.close()
            self._ranks = Pool([f"rank {rank}" for rank in range(size)])
            folder, device = str(self._ranks.folder), self._settings.device
            self._ranks.run(".ranks.jobs.twin:connect", folder, size, device, timeout=self._setup_seconds)
        try:
            yield self._ranks
        finally:
            if not self._trusted:
                self._ranks.close()
