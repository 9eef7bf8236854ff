"""Lets the reference process use the cores that the ranks leave idle while they wait for it."""

import contextlib
import os
from collections.abc import Iterator

import torch

# A container may show many more cores than its quota pays for.
_MOST_THREADS = 4
# Under these, other processes have the cores, or the user has said how many to take.
_SHARING = ("PYTEST_XDIST_WORKER", "OMP_NUM_THREADS")


@contextlib.contextmanager
def idle_cores() -> Iterator[None]:
    before = torch.get_num_threads()
    if not any(name in os.environ for name in _SHARING):
        torch.set_num_threads(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
    try:
        yield
    finally:
        torch.set_num_threads(before)
