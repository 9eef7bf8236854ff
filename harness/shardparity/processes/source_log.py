"""A worker's log of the code that it runs and of what that reads. It is a file, so that it outlives a crash."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

SUFFIX = ".sources"


def append(descriptor: int, sources: Mapping[str, str | None]) -> None:
    os.write(descriptor, f"{json.dumps(sources)}\n".encode())


def read(log: Path) -> dict[str, str | None]:
    """Each source, and a file's digest as it was read."""
    files: dict[str, str | None] = {}
    # A line may be half written.
    with contextlib.suppress(OSError, ValueError):
        for line in log.read_bytes().splitlines():
            files |= json.loads(line)
    return files
