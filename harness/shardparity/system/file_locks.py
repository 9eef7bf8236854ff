"""Keeps two commands on one machine from writing one file at once."""

import contextlib
import errno
import fcntl
import hashlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from shardparity.system import cleanup
from shardparity.system.errors import UsageError
from shardparity.system.files import draft_of


@contextlib.contextmanager
def claiming(path: Path) -> Iterator[None]:
    """By one of Linux's abstract socket names, which needs no file and goes with its owner. Nothing listens there."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0shardparity-{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise UsageError(f"another run is writing {path}; wait for it, or choose another --out") from None
        cleanup.hold(draft := draft_of(path.resolve()))
        try:
            yield
        finally:
            cleanup.release(draft)


@contextlib.contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """To read, change and write a file. The lock is on its folder, since the file is replaced or not there yet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(Path(os.path.realpath(path)).parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
