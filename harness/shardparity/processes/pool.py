"""LocalProcess processes that stay warm between jobs."""

import os
import pickle
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self, TypeVar

from shardparity.processes.local import MEMORY_VARIABLE, PATROL_SECONDS, LocalProcess
from shardparity.processes.postmortem import Fate, explain, own_error
from shardparity.processes.remote import Remote, Request, Served
from shardparity.results.sources import Sources
from shardparity.system import cleanup

# After one rank fails, the others get this long to fail too, or to reach the place where they will wait.
GRACE_SECONDS = 1.0
MAX_GROWTH_BYTES = 600 * 2**20


Answer = TypeVar("Answer")


class Process(Protocol):
    """A worker process, on this machine or another."""

    name: str

    @property
    def memory(self) -> int: ...
    @property
    def ends(self) -> tuple[Any, ...]: ...
    def send(self, request: bytes) -> None: ...
    def patrol(self) -> None: ...
    def receive(self, fate: Fate) -> Any: ...
    def examine(self, fate: Fate) -> None: ...
    def is_alive(self) -> bool: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


Start = Callable[[str, int, Path, dict[str, str]], Process]
"""From a name, a rank, a folder and further environment variables."""


def start_here(name: str, rank: int, folder: Path, variables: dict[str, str]) -> LocalProcess:
    return LocalProcess(name, folder / str(rank), os.environ | variables)


class Pool:
    """Every process takes each call. Any failure closes the pool, since it poisons the process group."""

    def __init__(
        self,
        names: list[str],
        start: Start = start_here,
        first_device: int | None = None,
        memory: float | None = None,
        sources: Sources | None = None,
    ) -> None:
        """`memory` is the most that a worker may hold, in GiB. `sources` is told of the files that they load."""
        self._sources = sources
        self.folder = cleanup.new_folder()
        self._workers: list[Process] = []
        self._first_memory: int | None = None
        self.is_busy = False
        try:
            for index, name in enumerate(names):
                own = {} if first_device is None else {"SHARDPARITY_DEVICE": str(first_device + index)}
                own |= {"SHARDPARITY_WORKER": str(index), MEMORY_VARIABLE: str(memory or "")}
                self._workers.append(start(name, index, self.folder, own))
        except BaseException as error:
            self._give_up(error)

    @property
    def size(self) -> int:
        return len(self._workers)

    def is_fit(self) -> bool:
        """False once closed, or grown by more than is worth keeping. Ask between cases."""
        if not (self._workers and all(worker.is_alive() for worker in self._workers)):
            return False
        memory = max(worker.memory for worker in self._workers)
        self._first_memory = min(self._first_memory or memory, memory)
        return memory - self._first_memory < MAX_GROWTH_BYTES

    def run(self, worker: Remote[Served], call: Callable[[Served], Answer], timeout: float) -> list[Answer]:
        """Each process's answer to one call of a method, as in `run(RANK, lambda rank: rank.observe(case), 60)`."""
        self.begin(worker, call)
        return self.finish(timeout)

    def begin(self, worker: Remote[Served], call: Callable[[Served], object]) -> None:
        """The first half of `run`. No other call may begin before `finish`."""
        call(worker.proxy(self._send))

    def ask(self, request: Request, timeout: float) -> Any:
        """In a pool of one."""
        self._send(request)
        return self.finish(timeout)[0]

    def _send(self, request: Request) -> None:
        try:
            message, self.is_busy = pickle.dumps(request), True
            for worker in self._workers:
                worker.send(message)
        except BaseException as error:
            self._give_up(error)

    def finish(self, timeout: float) -> list[Any]:
        self.is_busy = False
        try:
            return self._await(timeout)
        except BaseException as error:
            self._give_up(error)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.close()
        cleanup.remove_folder(self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _give_up(self, error: BaseException) -> NoReturn:
        try:
            if isinstance(error, Exception):
                cleanup.require_space(self.folder, error)
        finally:
            self.close()
        raise error

    def _await(self, timeout: float) -> list[Any]:
        fates = {worker: Fate(worker.name) for worker in self._workers}
        replies: dict[Process, Any] = {}
        deadline = time.monotonic() + timeout
        while len(replies) < self.size and (left := deadline - time.monotonic()) > 0:
            awaited = {worker: worker.ends for worker in fates.keys() - replies.keys()}
            ready = wait([end for ends in awaited.values() for end in ends], min(left, PATROL_SECONDS))
            for worker in (worker for worker, ends in awaited.items() if set(ends) & set(ready)):
                replies[worker] = worker.receive(fates[worker])
                if fates[worker].raised or not fates[worker].finished:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            for worker in awaited.keys() - replies.keys():
                worker.patrol()

        has_finished = all(fate.finished and not fate.raised for fate in fates.values())
        own = None if has_finished else own_error(list(fates.values()))
        for worker, fate in fates.items():
            if not (has_finished or own):
                worker.examine(fate)
            if self._sources:
                self._sources.add(fate.sources)
        if has_finished:
            return [replies[worker] for worker in self._workers]
        if own:
            raise own
        # In the order that they answered or died, which tells a cause from its effects.
        raise explain([fates[worker] for worker in replies | fates], timeout)
