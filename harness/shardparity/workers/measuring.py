"""The time and memory that a check takes on one rank, and its profiler trace."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from shardparity.cases.case import Case
from shardparity.results.result import Cost
from shardparity.system.files import writing


@contextlib.contextmanager
def measuring(device: torch.device) -> Iterator[Cost]:
    """What is yielded is filled in at the end."""
    cost, before, began = Cost(seconds=0, peak_bytes=None), _reset_peak(device), time.monotonic()
    yield cost
    cost.seconds = round(time.monotonic() - began, 3)
    cost.peak_bytes = None if before is None else max(0, _peak(device) - before)


@contextlib.contextmanager
def tracing(case: Case, rank: int) -> Iterator[None]:
    if not case.settings.traces:
        yield
        return
    folder = Path(case.settings.traces).expanduser() / case.file_name
    with writing(f"to {folder}", "change --traces"):
        folder.mkdir(parents=True, exist_ok=True)
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(folder / f"rank{rank}.json"))


def _reset_peak(device: torch.device) -> int | None:
    """None where neither the system nor the device's back end keeps one."""
    with contextlib.suppress(OSError, RuntimeError, AttributeError):
        if device.type == "cpu":
            Path("/proc/self/clear_refs").write_text("5")
        else:
            torch.accelerator.reset_peak_memory_stats(device)
        return _peak(device)
    return None


def _peak(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
