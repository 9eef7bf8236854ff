"""Worker processes that stay warm between jobs."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import psutil

from shardparity.ranks.postmortem import Fate, explain, last_words
from shardparity.ranks.worker import STACK_SIGNAL, Raised, serve

# After one rank fails, the others get this long to fail too, or to reach the place where they will wait.
GRACE_SECONDS = 1.0
MAX_GROWTH_BYTES = 600 * 2**20


class Worker:
    def __init__(self, name: str, stem: Path, environment: dict[str, str]) -> None:
        self.name = name
        self._log, self._stacks = stem.with_suffix(".log"), stem.with_suffix(".stacks")
        # Forking a server that has imported torch takes a twentieth of a second, and starting Python afresh ten.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["shardparity.ranks.jobs.preload"])
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self._log, self._stacks, environment))
        with _without_main_module():
            self.process.start()
        theirs.close()

    def send(self, request: bytes) -> None:
        # A worker that has died is found out when its answer is awaited.
        with contextlib.suppress(OSError):
            os.truncate(self._log, 0)
        with contextlib.suppress(OSError):
            self.connection.send_bytes(request)

    def receive(self, fate: Fate) -> Any:
        try:
            if self.connection.poll():
                reply = pickle.loads(self.connection.recv_bytes())
                fate.finished, fate.raised = True, reply if isinstance(reply, Raised) else None
                return reply
        except (EOFError, OSError):
            pass
        self.process.join(timeout=5)
        fate.exit_code = self.process.exitcode
        return None

    def examine(self, fate: Fate) -> None:
        if not fate.finished and fate.exit_code is None and self.process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, STACK_SIGNAL)
            deadline = time.monotonic() + 2
            # The dump is whole once it reaches the worker's outermost frame.
            while " in serve" not in fate.stack and time.monotonic() < deadline:
                time.sleep(0.02)
                fate.stack = _tail(self._stacks, 2**16)
        fate.output = last_words(_tail(self._log, 2**16))

    @property
    def memory(self) -> int:
        try:
            return psutil.Process(self.process.pid).memory_info().rss
        except psutil.Error:
            return 0


class Pool:
    """Every worker runs each job. Any failure closes the pool, since it poisons the process group."""

    def __init__(self, names: list[str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="shardparity-"))
        self._workers: list[Worker] = []
        self._first_memory: int | None = None
        try:
            for index, name in enumerate(names):
                environment = os.environ | {"SHARDPARITY_WORKER": str(index)}
                self._workers.append(Worker(name, self.folder / str(index), environment))
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return len(self._workers)

    def is_fit(self) -> bool:
        """False once closed, or grown by more than is worth keeping. Ask between cases."""
        if not (self._workers and all(worker.process.is_alive() for worker in self._workers)):
            return False
        memory = max(worker.memory for worker in self._workers)
        self._first_memory = min(self._first_memory or memory, memory)
        return memory - self._first_memory < MAX_GROWTH_BYTES

    def run(self, job: str, *arguments: Any, timeout: float) -> list[Any]:
        """`job` is `module:function`, with a leading dot for our own modules. Returns each worker's answer."""
        try:
            return self._run(pickle.dumps((job, arguments)), timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
            worker.process.close()
            worker.connection.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, request: bytes, timeout: float) -> list[Any]:
        for worker in self._workers:
            worker.send(request)
        fates = {worker: Fate(worker.name) for worker in self._workers}
        replies: dict[Worker, Any] = {}
        deadline = time.monotonic() + timeout
        while len(replies) < self.size and (left := deadline - time.monotonic()) > 0:
            awaited = {worker: (worker.connection, worker.process.sentinel) for worker in fates.keys() - replies.keys()}
            ready = wait([end for ends in awaited.values() for end in ends], left)
            for worker in (worker for worker, ends in awaited.items() if set(ends) & set(ready)):
                replies[worker] = worker.receive(fates[worker])
                if fates[worker].raised or not fates[worker].finished:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)

        if all(fate.finished and not fate.raised for fate in fates.values()):
            return [replies[worker] for worker in self._workers]
        for fate in fates.values():
            if fate.raised and fate.raised.own:
                raise fate.raised.own
        for worker, fate in fates.items():
            worker.examine(fate)
        raise explain(list(fates.values()), timeout)


@contextlib.contextmanager
def _without_main_module() -> Iterator[None]:
    """multiprocessing would run the user's script again in every worker."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _tail(path: Path, size: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""
