"""The loop of one worker process."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from shardparity.core import interrupts
from shardparity.core.errors import MissingError, UnavailableError, UnsupportedError, UsageError, one_line
from shardparity.ranks import source_log

STACK_SIGNAL = signal.SIGUSR1


@dataclass(frozen=True)
class Raised:
    summary: str
    traceback: str
    time: float
    own: Exception | None
    """The error itself, where it is one that the harness gives a meaning."""


def serve(connection: Connection, log: Path, stacks: Path, environment: dict[str, str]) -> None:
    # Whatever this process starts can then be ended with it.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    interrupts.allow()
    try:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    except FileNotFoundError:
        # The run was stopped while the fork server was loading.
        os._exit(0)
    for stream in (1, 2):
        os.dup2(output, stream)
    # The fork server's environment is as old as the server. The compiler's cache is to outlast the temporary folder.
    lasting = {name: os.environ[name] for name in ["TORCHINDUCTOR_CACHE_DIR"] if name in os.environ}
    os.environ.clear()
    os.environ.update(lasting | environment, TMPDIR=str(log.parent))
    tempfile.tempdir = None
    import_module("shardparity.catalog.hub_kernels").forbid()
    # If memory runs out before anyone notices, the kernel is to end a worker and not the run.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # What was printed just before a crash must not be lost in a buffer.
    sys.stdout = os.fdopen(1, "w", buffering=1, errors="backslashreplace", closefd=False)
    faulthandler.enable(output)
    faulthandler.register(STACK_SIGNAL, os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    threading.Thread(target=_follow_parent, daemon=True).start()
    watcher = import_module("shardparity.ranks.jobs.source_hooks").start(log.with_suffix(source_log.SUFFIX))

    own = os.getpid()
    while True:
        try:
            job, arguments = pickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        answer = _answer(job, arguments)
        if os.getpid() != own:
            # The job forked, and its child came back here too.
            os._exit(0)
        watcher.note_named_files()
        # Not Connection.send: torch teaches it to pass tensors through shared memory, which is often small.
        connection.send_bytes(answer)


def _answer(job: str, arguments: tuple[Any, ...]) -> bytes:
    try:
        module, _, function = job.partition(":")
        answer = getattr(import_module(module, "shardparity"), function)(*arguments)
        # Or the next case would get the blame.
        import_module("shardparity.catalog.blame").require_working_device()
        return pickle.dumps(answer)
    except BaseException as error:
        own = error if isinstance(error, UsageError | UnavailableError | UnsupportedError | MissingError) else None
        return pickle.dumps(Raised(one_line(error), traceback.format_exc(), time.time(), own))
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()


def _follow_parent() -> None:
    """A rank that hangs in a collective must not outlive a main process that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
