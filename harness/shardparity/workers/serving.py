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
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

from shardparity.catalog import hub_kernels
from shardparity.catalog.blame import require_working_device
from shardparity.processes import source_log
from shardparity.processes.remote import STACK_SIGNAL, Raised, Remote, Request, Served
from shardparity.system import interrupts
from shardparity.system.errors import MissingError, UnavailableError, UnsupportedError, UsageError, one_line
from shardparity.workers import source_hooks
from shardparity.workers.tracebacks import without_the_harness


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
    hub_kernels.forbid()
    # If memory runs out before anyone notices, the kernel is to end a worker and not the run.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # What was printed just before a crash must not be lost in a buffer.
    sys.stdout = os.fdopen(1, "w", buffering=1, errors="backslashreplace", closefd=False)
    faulthandler.enable(output)
    faulthandler.register(STACK_SIGNAL, os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    threading.Thread(target=_follow_parent, daemon=True).start()
    watcher = source_hooks.start(log.with_suffix(source_log.SUFFIX))

    own = os.getpid()
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        answer = _answer(request)
        if os.getpid() != own:
            # The job forked, and its child came back here too.
            os._exit(0)
        watcher.note_named_files()
        # Not Connection.send: torch teaches it to pass tensors through shared memory, which is often small.
        connection.send_bytes(answer)


def object_of(worker: Remote[Served]) -> Served:
    """This process's own."""
    return cast(Served, _object_named(worker.name))


@cache
def _object_named(name: str) -> Any:
    return resolve_name(name)()


def _answer(message: bytes) -> bytes:
    try:
        request: Request = pickle.loads(message)
        answer = getattr(_object_named(request.worker), request.method)(*request.arguments, **request.keywords)
        # Or the next case would get the blame.
        require_working_device()
        return pickle.dumps(answer)
    except BaseException as error:
        own = error if isinstance(error, UsageError | UnavailableError | UnsupportedError | MissingError) else None
        return pickle.dumps(Raised(one_line(error), without_the_harness(error), time.time(), own))
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()


def _follow_parent() -> None:
    """A rank that hangs in a collective must not outlive a main process that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
