"""Ten times the cases, against a tenth of them, in time and memory: python benchmarks/scaling.py"""

import contextlib
import subprocess
import sys
import tempfile
import time

import psutil

from shardparity.catalog.classes import core_specs

COUNT = 220


def memory_of(process: psutil.Process) -> int:
    """With each shared page counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_full_info().pss
    return total


def measure(models: list[str]) -> tuple[float, float]:
    call = [sys.executable, "-m", "shardparity", "run", "--models", ",".join(models), "--checks", "forward"]
    with tempfile.TemporaryDirectory() as folder:
        began, peak = time.monotonic(), 0
        run = psutil.Popen(call, cwd=folder, stdout=subprocess.DEVNULL)
        while run.poll() is None:
            peak = max(peak, memory_of(run))
            time.sleep(0.5)
    seconds = time.monotonic() - began
    assert run.returncode == 0
    print(f"{len(models)} cases: {seconds:.1f} s, at most {peak / 2**20:.0f} MiB")
    return seconds, peak


if __name__ == "__main__":
    names = [spec.class_name for spec in core_specs()][:COUNT]
    one, few, many = measure(names[:1]), measure(names[::10]), measure(names)
    print(f"ratio: {many[0] / few[0]:.1f} in time, {many[1] / few[1]:.2f} in memory")
    among_few, among_many = (few[0] - one[0]) / (COUNT // 10 - 1), (many[0] - one[0]) / (COUNT - 1)
    print(f"without the start, a case takes {among_few:.2f} s and {among_many:.2f} s")
