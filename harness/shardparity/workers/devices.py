"""Chooses devices, threads and a back end from what torch finds."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from shardparity.cases.case import Case
from shardparity.parallelizers.mesh import why_no_mesh
from shardparity.system.errors import UsageError
from shardparity.workers.determinism import make_deterministic

# A container may show many more cores than its quota pays for.
_MOST_THREADS = 4
# Under these, other processes have the cores, or the user has said how many to take.
_SHARING = ("PYTEST_XDIST_WORKER", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class Devices:
    type: str
    indices: tuple[int, ...]
    passed_over: str | None = None
    """Why `auto` did not take the accelerator that torch finds."""

    def claim(self, rank: int) -> torch.device:
        """With fewer devices than ranks, ranks share them."""
        if self.type == "cpu":
            return torch.device("cpu")
        # A launcher, or a lease among pytest-xdist's workers, says which device is this process's.
        index = self.indices[int(os.environ.get("SHARDPARITY_DEVICE", rank)) % len(self.indices)]
        # Even a lone device 0, or a mesh would bind the device that LOCAL_RANK names.
        torch.accelerator.set_device_index(index)
        # TF32 would raise the noise a thousandfold, and hide faults under it.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        make_deterministic(self.type)
        return torch.device(self.type, index)

    def free_bytes(self) -> float | None:
        """On the first, where its back end says."""
        ask = getattr(torch.get_device_module(self.type), "mem_get_info", None)
        return float(ask(self.claim(0))[0]) if ask else None

    @property
    def names(self) -> list[str]:
        name_of = getattr(torch.get_device_module(self.type), "get_device_name", None)
        return [name_of(index) for index in self.indices] if name_of else [self.type]


def find_devices(wanted: str) -> Devices:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = {"cpu": 1} | ({accelerator.type: torch.accelerator.device_count()} if accelerator else {})
    if wanted == "auto" and accelerator and (why := why_no_mesh(accelerator.type)):
        return Devices("cpu", (0,), why)
    kind, colon, index = (list(found)[-1] if wanted == "auto" else wanted).partition(":")
    if kind not in found or (colon and not (index.isdecimal() and int(index) < found[kind])):
        present = " and ".join(name if name == "cpu" else f"{count} {name}" for name, count in found.items())
        raise UsageError(
            f"the device '{wanted}' is absent: torch {torch.__version__} finds {present}; "
            f"use --device {list(found)[-1]}, or install a build of torch and a driver for that device"
        )
    return Devices(kind, (int(index),) if colon else tuple(range(found[kind])))


def identity_of(device: torch.device) -> str:
    """Ranks that each see only their own GPU all call it device 0."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", lambda _: None)(device.index)
    return f"{socket.gethostname()} {getattr(properties, 'uuid', device)}"


def supporting(dtype: torch.dtype, device: torch.device) -> torch.device:
    """`device`, or the CPU if it lacks the dtype, as Apple's GPUs lack float64."""
    try:
        torch.zeros(1, dtype=dtype, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


@contextlib.contextmanager
def idle_cores(case: Case, processes: int = 1) -> Iterator[None]:
    """On real weights, the `processes` that compute at the same time share all the cores."""
    before = torch.get_num_threads()
    if case.spec.is_checkpoint and not case.traits.compares_bits and not any(name in os.environ for name in _SHARING):
        torch.set_num_threads(max(1, min(_MOST_THREADS, len(os.sched_getaffinity(0)) // processes)))
    try:
        yield
    finally:
        torch.set_num_threads(before)
