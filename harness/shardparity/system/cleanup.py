"""Temporary folders and process groups, which go even if this process is killed."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from shardparity.system import janitor
from shardparity.system.errors import UnavailableError, UsageError
from shardparity.system.files import writing

_NEXT_TO_NOTHING_BYTES = 2**18


def hold(item: int | Path) -> None:
    """A process group's number, or a path that this process made."""
    _tell(True, item)


def release(item: int | Path) -> None:
    _tell(False, item)


def new_folder() -> Path:
    _janitor()
    with writing("a temporary folder", "set TMPDIR", verb="make"):
        folder = Path(tempfile.mkdtemp(prefix="shardparity-"))
    hold(folder)
    return folder


def remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    release(folder)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    folder = new_folder()
    try:
        yield folder
    finally:
        remove_folder(folder)


def require_space(folder: Path, failure: BaseException) -> None:
    """A failure on a full disk is no fault of the model's or the parallelizer's."""
    # What could not be written may have been removed since, and its space freed.
    is_named = isinstance(failure, UnavailableError) and os.strerror(errno.ENOSPC) in str(failure)
    if is_named or (folder.is_dir() and shutil.disk_usage(folder).free < _NEXT_TO_NOTHING_BYTES):
        raise UsageError(
            f"the disk that holds {folder.parent} is full; free some space or set TMPDIR, then add --resume"
        ) from None


def _tell(is_held: bool, item: int | Path) -> None:
    pipe, line = _janitor().stdin, json.dumps([is_held, item if isinstance(item, int) else str(item.absolute())])
    assert pipe is not None
    with contextlib.suppress(OSError):
        pipe.write(f"{line}\n".encode())


@cache
def _janitor() -> "subprocess.Popen[bytes]":
    """In a session of its own, which a signal to the whole job does not reach."""
    call, nowhere = [sys.executable, "-I", "-S", janitor.__file__], subprocess.DEVNULL
    return subprocess.Popen(call, 0, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True)
