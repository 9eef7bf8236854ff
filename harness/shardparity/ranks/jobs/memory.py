"""Whether a checkpoint's cases will fit in memory, worked out from its config before any weights are read."""

import contextlib
from pathlib import Path

import psutil
import torch

from shardparity.catalog.build import skeleton
from shardparity.core.case import TRAINING_CHECKS, Case
from shardparity.core.errors import UsageError
from shardparity.ranks.devices import find_devices
from shardparity.ranks.jobs.models import dtype_of

_GIB = 2**30
_A_PROCESS = 0.3 * _GIB
# Copies of the weights at the peak, beside the model as it was loaded. Training adds gradients and optimizer states.
_IN_THE_WIDEST_RUN = {False: 1, True: 8}
_ON_A_RANK = {False: 1, True: 6}
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def exact_dtypes(cases: list[Case]) -> list[str]:
    """For cases of one checkpoint, the dtype that each is to be judged against."""
    spec, settings = cases[0].spec, cases[0].settings
    try:
        count = sum(weight.numel() for weight in skeleton(spec).parameters())
    except UsageError:
        raise
    except Exception:
        # Loading it will say why.
        return ["float64"] * len(cases)
    free = settings.memory * _GIB if settings.memory else _free(settings.device)
    choices = (torch.float64,) if settings.dtype == "float32" else (torch.float64, torch.float32)
    fitting = [next((each for each in choices if needed(case, count, each) <= free), None) for case in cases]
    if too_large := [case for case, dtype in zip(cases, fitting, strict=True) if dtype is None]:
        worst = max(too_large, key=lambda case: needed(case, count, choices[-1]))
        fewer = " fewer --checks," if len(too_large) < len(cases) else ""
        raise UsageError(
            f"{worst.check} of {spec.location} needs about {needed(worst, count, choices[-1]) / _GIB:.1f} GiB for its "
            f"{count:,} parameters, and {free / _GIB:.1f} GiB are free; use{fewer} --shrink for a tiny model with the "
            "same features, or --layers N for the real weights of the first N layers"
        )
    return [str(dtype).removeprefix("torch.") for dtype in fitting]


def needed(case: Case, parameters: int, exact: torch.dtype) -> float:
    """In bytes, for the reference and all ranks together. Weights are read in float32."""
    trains, tested, ranks = case.check in TRAINING_CHECKS, dtype_of(case.settings).itemsize, case.plan.world_size
    reference = tested + _IN_THE_WIDEST_RUN[trains] * exact.itemsize
    rank = 4 + _ON_A_RANK[trains] * (4 if trains else tested)
    return parameters * (reference + ranks * rank) + (1 + ranks) * _A_PROCESS


def _free(device: str) -> float:
    free = [float(psutil.virtual_memory().available)]
    for path in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            free.append(float(Path(path).read_text()))
    return min(free + find_devices(device).free_bytes())
