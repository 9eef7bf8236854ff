"""The reference processes of a run."""

import contextlib
from pathlib import Path
from typing import Any

from shardparity.cases.case import Case
from shardparity.cases.lookahead import Lookahead
from shardparity.processes.pool import Pool
from shardparity.processes.postmortem import JobFailedError
from shardparity.processes.remote import Request
from shardparity.results.sources import Sources
from shardparity.workers import REFERENCE


class References:
    def __init__(self, device: int | None, timeout: float, sources: Sources) -> None:
        self.ahead, self._device, self._timeout, self._sources = Lookahead(), device, timeout, sources
        self._pools: dict[int, Pool] = {}
        self._turn = 0

    @property
    def current(self) -> Pool:
        """Idle, and the one with the latest case's model."""
        if pool := self._pools.get(self._turn):
            settle(pool, self._timeout)
        return self._pool(self._turn)

    def ask(self, request: Request) -> Any:
        return self.current.ask(request, self._timeout)

    def turn_to(self, case: Case) -> None:
        """The others begin on the models that follow."""
        self._turn = self.ahead.turn_of(case)
        for cases in self.ahead.cases_of_later_models(case):
            if not (pool := self._pool(self.ahead.turn_of(cases[0]))).is_busy:
                _work_ahead(pool, cases, None)

    def work_ahead(self, case: Case, folder: Path) -> None:
        """While the ranks have this case."""
        if later := self.ahead.cases_during(case):
            _work_ahead(self.current, later, folder)

    def move_to(self, device: int) -> None:
        if device != self._device:
            self._device = device
            self.close()

    def close_if_grown(self) -> None:
        if (pool := self._pools.get(self._turn)) and not pool.is_fit():
            pool.close()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _pool(self, turn: int) -> Pool:
        if not ((pool := self._pools.get(turn)) and pool.size):
            pool = self._pools[turn] = Pool(["the reference process"], first_device=self._device, sources=self._sources)
        return pool


def _work_ahead(pool: Pool, cases: list[Case], folder: Path | None) -> None:
    pool.begin(REFERENCE, lambda reference: reference.work_ahead(cases, folder))


def settle(pool: Pool, timeout: float) -> None:
    """A worker that dies over a later case's work is replaced, and that case will find the cause."""
    if pool.size and pool.is_busy:
        with contextlib.suppress(JobFailedError):
            pool.finish(timeout)
