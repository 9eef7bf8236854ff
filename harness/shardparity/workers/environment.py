"""Facts about the machine, for the run file and for `doctor`. Never the process's environment at large."""

import contextlib
import platform
import re
import subprocess
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from shardparity import compat
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.parallelizers.mesh import mesh_for
from shardparity.workers.devices import find_devices


def environment(settings: Settings) -> dict[str, Any]:
    devices = find_devices(settings.device)
    devices.claim(0)
    names = [f"{count} x {name}" if count > 1 else name for name, count in Counter(devices.names).items()]
    return {
        "shardparity": version("shardparity"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": compat.transformers_version(),
        "commit": _commit(),
        "platform": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": psutil.cpu_count(),
        "device": devices.type,
        "devices": devices.names,
        "hardware": settings.hardware or ", ".join(names),
        "simulate": settings.simulate,
        "runtime": _runtime(devices.type),
        "tf32": devices.type == "cuda" and (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32),
        # On an accelerator, an operator that has no deterministic algorithm still runs.
        "deterministic": devices.type == "cpu",
        **({"passed_over": devices.passed_over} if devices.passed_over else {}),
    }


def _commit() -> str | None:
    """Of the current folder, which is where the code under test is."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True, timeout=10
        ).stdout.strip()
    return None


def _processor() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor()


def _runtime(device_type: str) -> str | None:
    found = {"cuda": torch.version.cuda, "hip": torch.version.hip, "xpu": getattr(torch.version, "xpu", None)}
    found |= {"cudnn": torch.backends.cudnn.version()} if device_type == "cuda" else {}
    return ", ".join(f"{name} {each}" for name, each in found.items() if each and device_type != "cpu") or None


def back_ends() -> dict[str, bool]:
    return {
        name: dist.is_backend_available(name) for name in dist.Backend.backend_list if name not in ("undefined", "fake")
    }


def free_device_bytes(device: str) -> float | None:
    return find_devices(device).free_bytes()


def collective(device: str) -> tuple[str, str, bool]:
    """This rank's device, its back end, and whether a sum and a gather came out right."""
    rank, size = dist.get_rank(), dist.get_world_size()
    place = find_devices(device).claim(rank)
    mesh = mesh_for(Plan(dp=size), place)
    group = mesh.get_group() if mesh else None
    total, parts = torch.full([4], rank + 1.0, device=place), [torch.zeros(1, device=place) for _ in range(size)]
    dist.all_reduce(total, group=group)
    dist.all_gather(parts, torch.full([1], float(rank), device=place), group=group)
    is_right = total.tolist() == [size * (size + 1) / 2] * 4 and torch.cat(parts).tolist() == list(range(size))
    return str(place), str(dist.get_backend()), is_right
