"""How much memory is left, within a container's limit too."""

import contextlib
import re
from pathlib import Path

import psutil

GIB = 2**30
# For each version of control groups: the limit, the statistics, and the line of what cannot be reclaimed.
_GROUPS = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))
_ROOT = Path("/sys/fs/cgroup")


def free_memory(with_swap: bool = False) -> int:
    free = psutil.virtual_memory().available
    free += psutil.swap_memory().free if with_swap else 0
    for limit, statistics, used in _GROUPS:
        with contextlib.suppress(OSError, ValueError, IndexError):
            taken = re.findall(rf"^{used} (\d+)", (_ROOT / statistics).read_text(), re.MULTILINE)[0]
            free = min(free, int((_ROOT / limit).read_text()) - int(taken))
    return free
