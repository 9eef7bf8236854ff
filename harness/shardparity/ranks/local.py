"""A worker process on this machine, as the process that started it sees it."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from shardparity.ranks.postmortem import Fate, last_words
from shardparity.ranks.worker import STACK_SIGNAL, Raised, serve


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

    @property
    def ends(self) -> tuple[Any, ...]:
        """One of these is ready once it has answered or died."""
        return self.connection, self.process.sentinel

    def is_alive(self) -> bool:
        return self.process.is_alive()

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self.process.join()
        self.process.close()
        self.connection.close()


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
