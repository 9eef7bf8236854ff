"""Keeps pytest-xdist's workers from computing on one accelerator at the same time."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def first_device(ranks: int, devices: int) -> int | None:
    """Workers take blocks of devices in turn. None outside pytest-xdist."""
    worker = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
    return int(worker) % max(1, devices // ranks) * ranks if worker.isdecimal() else None


@contextlib.contextmanager
def leasing(first: int | None, ranks: int, devices: int) -> Iterator[None]:
    """Waits for the devices. They are taken in rising order, so that no two workers wait for each other."""
    with contextlib.ExitStack() as held:
        for device in () if first is None else sorted({(first + rank) % devices for rank in range(ranks)}):
            lock = Path(tempfile.gettempdir(), f"shardparity-{os.getuid()}-device{device}.lock")
            fcntl.flock(held.enter_context(lock.open("a")), fcntl.LOCK_EX)
        yield
