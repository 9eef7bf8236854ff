"""Whether a checkpoint's cases will fit in memory, worked out from its config before any weights are read."""

import math
import os

import torch

from shardparity.cases.case import Case
from shardparity.catalog.build import skeleton
from shardparity.system.errors import UsageError
from shardparity.system.memory import GIB, free_memory
from shardparity.workers.devices import find_devices
from shardparity.workers.models import dtype_of

_A_PROCESS = 0.3 * GIB
# Copies of the weights at the peak, beside the model as it was loaded. Training adds gradients and optimizer states.
_IN_THE_WIDEST_RUN = {False: 1, True: 8}
_ON_A_RANK = {False: 1, True: 6}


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
    choices = (torch.float64,) if settings.dtype == "float32" else (torch.float64, torch.float32)
    exact = []
    for case in cases:
        places = _places(case)
        fitting = (each for each in choices if all(needed(case, count, each, ranks) <= free for ranks, free in places))
        if not (dtype := next(fitting, None)):
            need, free = max(
                ((needed(case, count, choices[-1], ranks), free) for ranks, free in places),
                key=lambda each: each[0] - each[1],
            )
            fewer = " fewer --checks," if case.traits.trains else ""
            raise UsageError(
                f"{case.check} of {spec.location} needs about {need / GIB:.1f} GiB for its {count:,} parameters, and "
                f"{free / GIB:.1f} GiB are free; use{fewer} --shrink for a tiny model with the same features, or "
                "--layers N for the real weights of the first N layers"
            )
        exact.append(str(dtype).removeprefix("torch."))
    return exact


def needed(case: Case, parameters: int, exact: torch.dtype, ranks: int) -> float:
    """In bytes, for the reference and that many ranks. Weights are read in float32."""
    trains, tested = case.traits.trains, dtype_of(case.settings).itemsize
    reference = tested + _IN_THE_WIDEST_RUN[trains] * exact.itemsize
    rank = 4 + _ON_A_RANK[trains] * (4 if trains else tested)
    return parameters * (reference + ranks * rank) + (1 + ranks) * _A_PROCESS


def _places(case: Case) -> list[tuple[int, float]]:
    """This machine and the device of the unsplit runs: how many ranks each has too, and its free bytes."""
    settings, size = case.settings, case.plan.world_size
    ranks = min(size, int(os.environ.get("LOCAL_WORLD_SIZE") or size))
    if settings.memory:
        return [(ranks, settings.memory * GIB)]
    devices = find_devices(settings.device)
    on_device = devices.free_bytes()
    return [
        (ranks, free_memory()),
        *([] if on_device is None else [(math.ceil(ranks / len(devices.indices)), on_device)]),
    ]
