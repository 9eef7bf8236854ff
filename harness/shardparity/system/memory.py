"""How much memory is left, within the limits of a container or a job too."""

import contextlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

GIB = 2**30
# By the controller's name in each version of control groups: its limit, and the statistic of what cannot be reclaimed.
_VERSIONS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def free_memory(with_swap: bool = False) -> int:
    free = psutil.virtual_memory().available
    free += psutil.swap_memory().free if with_swap else 0
    return min([free, *room_in_control_groups(Path("/"))])


def room_in_control_groups(root: Path) -> Iterator[int]:
    for limit, used in _limit_files(root):
        with contextlib.suppress(OSError, ValueError, IndexError):
            most = int(limit.read_text())
            yield most - int(re.findall(rf"^{used} (\d+)", limit.with_name("memory.stat").read_text(), re.MULTILINE)[0])


@cache
def _limit_files(root: Path) -> list[tuple[Path, str]]:
    """Of this process's group and of each above it. Slurm puts a job's limit some levels above its tasks."""
    files = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = PurePosixPath(path.lstrip("/"))
            for name in _VERSIONS.keys() & controllers.split(","):
                limit, used = _VERSIONS[name]
                files += [(root / "sys/fs/cgroup" / name / group / limit, used) for group in (own, *own.parents)]
    return files
