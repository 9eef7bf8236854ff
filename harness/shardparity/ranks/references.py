"""The reference processes of a run."""

import contextlib
from pathlib import Path

from shardparity.core.case import Case
from shardparity.core.sources import Sources
from shardparity.ranks.lookahead import Lookahead
from shardparity.ranks.pool import Pool
from shardparity.ranks.postmortem import JobFailedError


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

    def turn_to(self, case: Case) -> None:
        """The others begin on the models that follow."""
        self._turn = self.ahead.turn_of(case)
        for cases in self.ahead.controls_of_later_models(case):
            if not (pool := self._pool(self.ahead.turn_of(cases[0]))).is_busy:
                pool.begin(".ranks.jobs.ahead:controls", cases, None)

    def work_ahead(self, case: Case, folder: Path) -> None:
        """While the ranks have this case."""
        if later := self.ahead.controls_during(case):
            self.current.begin(".ranks.jobs.ahead:controls", later, folder)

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


def settle(pool: Pool, timeout: float) -> None:
    """A worker that dies over a later case's work is replaced, and that case will find the cause."""
    if pool.size and pool.is_busy:
        with contextlib.suppress(JobFailedError):
            pool.finish(timeout)
