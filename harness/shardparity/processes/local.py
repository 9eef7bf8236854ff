"""A worker process on this machine, as the process that started it sees it."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import time
from collections.abc import Iterator
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import psutil

from shardparity.processes import source_log
from shardparity.processes.postmortem import Fate, last_words
from shardparity.processes.remote import STACK_SIGNAL, Raised
from shardparity.system import cleanup, interrupts
from shardparity.system.memory import GIB, free_memory

PATROL_SECONDS = 0.1
_CENSUS_SECONDS = 0.5
MEMORY_VARIABLE = "SHARDPARITY_RANK_MEMORY"
_RESERVE_BYTES = GIB // 2
_MOST_OUTPUT_BYTES, _KEPT_OUTPUT_BYTES = 2**22, 2**16


class LocalProcess:
    def __init__(self, name: str, stem: Path, environment: dict[str, str]) -> None:
        self.name = name
        self._log, self._stacks = stem.with_suffix(".log"), stem.with_suffix(".stacks")
        # Forking a server that has imported torch takes a twentieth of a second, and starting Python afresh ten.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["shardparity.workers.preload"])
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self._log, self._stacks, environment))
        # The fork server's socket is in there.
        cleanup.hold(Path(multiprocessing.util.get_temp_dir()))
        resource_tracker.ensure_running()
        # Until the server ignores it, Ctrl-C would print the traceback of an import. Starting the tracker undoes this.
        with interrupts.deferred():
            forkserver.ensure_running()
        with _without_main_module():
            self.process.start()
        theirs.close()
        self._pid = int(self.process.pid or 0)
        cleanup.hold(self._pid)
        self._most_memory = float(environment.get(MEMORY_VARIABLE) or "inf") * GIB
        self._memory_before = self._dropped_bytes = 0
        self._stopped_for = self._stack = ""

    def send(self, request: bytes) -> None:
        self._memory_before, self._dropped_bytes = self.memory, 0
        self._next_census = time.monotonic() + _CENSUS_SECONDS
        # A worker that has died is found out when its answer is awaited.
        with contextlib.suppress(OSError):
            os.truncate(self._log, 0)
        with contextlib.suppress(OSError):
            self.connection.send_bytes(request)

    def patrol(self) -> None:
        """While it works, keeps it from filling the disk with its output or the machine's memory."""
        with contextlib.suppress(OSError):
            if (size := self._log.stat().st_size) > _MOST_OUTPUT_BYTES:
                last = _tail(self._log, _KEPT_OUTPUT_BYTES)
                os.truncate(self._log, 0)
                self._dropped_bytes += size
                with self._log.open("a", encoding="utf-8") as log:
                    log.write(last)
        memory = self.memory + self._memory_of_children()
        if memory > self._most_memory:
            why = f"more than the {self._most_memory / GIB:g} of --rank-memory"
        elif memory - self._memory_before > _RESERVE_BYTES > free_memory(with_swap=True):
            why = "as the machine ran out"
        else:
            return
        self._stopped_for, self._stack = f"holding {memory / GIB:.1f} GiB of memory, {why}", self._dump_stack(0.2)
        self.kill()

    def _memory_of_children(self) -> int:
        """Finding them is slow, so it is done at intervals."""
        if time.monotonic() < self._next_census:
            return 0
        self._next_census = time.monotonic() + _CENSUS_SECONDS
        with contextlib.suppress(OSError):
            # Linux can say that there are none without a look at every process.
            lists = list(Path(f"/proc/{self._pid}/task").glob("*/children"))
            if lists and not any(each.read_bytes() for each in lists):
                return 0
        with contextlib.suppress(psutil.Error):
            return sum(child.memory_full_info().uss for child in psutil.Process(self._pid).children(recursive=True))
        return 0

    def receive(self, fate: Fate) -> Any:
        try:
            if self.connection.poll():
                reply = pickle.loads(self.connection.recv_bytes())
                fate.finished, fate.raised = True, reply if isinstance(reply, Raised) else None
                fate.sources = source_log.read(self._log.with_suffix(source_log.SUFFIX))
                return reply
        except (EOFError, OSError):
            pass
        self.process.join(timeout=5)
        fate.exit_code, fate.stopped_for, fate.stack = self.process.exitcode, self._stopped_for, self._stack
        return None

    def examine(self, fate: Fate) -> None:
        if not fate.finished and fate.exit_code is None:
            fate.stack = self._dump_stack(2)
        fate.sources = source_log.read(self._log.with_suffix(source_log.SUFFIX))
        fate.output, fate.dropped_bytes = last_words(_tail(self._log, _KEPT_OUTPUT_BYTES)), self._dropped_bytes

    def _dump_stack(self, seconds: float) -> str:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, STACK_SIGNAL)
        stack, deadline = "", time.monotonic() + seconds
        # The dump is whole once it reaches the worker's outermost frame.
        while " in serve" not in stack and time.monotonic() < deadline:
            time.sleep(0.02)
            stack = _tail(self._stacks, _KEPT_OUTPUT_BYTES)
        return stack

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
        with contextlib.suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)
        # It may not have made its group yet.
        self.process.kill()

    def close(self) -> None:
        self.process.join()
        cleanup.release(self._pid)
        self.process.close()
        self.connection.close()


def _serve(*arguments: Any) -> None:
    resolve_name("shardparity.workers.serving:serve")(*arguments)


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
