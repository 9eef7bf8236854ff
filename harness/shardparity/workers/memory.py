"""Whether a checkpoint's cases will fit in memory, worked out from its config before any weights are read."""

import math
import os
from dataclasses import dataclass

import torch
from torch import nn

from shardparity.cases.case import Case
from shardparity.catalog.build import skeleton
from shardparity.config.parallelizers import is_trusted
from shardparity.system.errors import UsageError
from shardparity.system.memory import GIB, free_memory
from shardparity.workers.devices import find_devices
from shardparity.workers.models import dtype_of

_A_PROCESS = 0.3 * GIB
# Each is by whether the check trains, which adds gradients and optimizer states. These two count copies of the weights.
_IN_THE_WIDEST_RUN = {False: 1, True: 8}
_ON_A_RANK = {False: 1, True: 6}
# Where the weights are mapped: copies of the weights that a process holds, and of its largest one.
_MAPPED = {False: 2, True: 5}
_OF_THE_LARGEST = {False: 2, True: 7}
# The outputs of all calls, in every process that they pass through, for each entry of the vocabulary.
_BYTES_A_WORD = 50_000


@dataclass(frozen=True)
class Size:
    parameters: int
    largest: int
    tied: int
    """The parameters that two ends of the model share, and so two stages hold."""
    vocabulary: int

    @classmethod
    def of(cls, model: nn.Module) -> "Size":
        counts = [each.numel() for each in model.parameters()]
        named = sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False))
        tables = (len(each.weight) for each in model.modules() if isinstance(each, nn.Embedding))
        return cls(sum(counts), max(counts), min(named - sum(counts), max(counts)), max(tables, default=0))


def exact_dtypes(cases: list[Case]) -> list[str]:
    """For cases of one checkpoint, the dtype that each is to be judged against."""
    try:
        size = Size.of(skeleton(cases[0].spec))
    except UsageError:
        raise
    except Exception:
        # Loading it will say why.
        return ["float64"] * len(cases)
    return [str(_widest_that_fits(case, size)).removeprefix("torch.") for case in cases]


def _widest_that_fits(case: Case, size: Size) -> torch.dtype:
    may_do_without = case.settings.dtype != "float32" or _is_mapped(case)
    places = _places(case)
    for exact in (torch.float64, torch.float32) if may_do_without else (torch.float64,):
        needs = [(needed(case, size, exact, ranks), free) for ranks, free in places]
        need, free = max(needs, key=lambda each: each[0] - each[1])
        if need <= free:
            return exact
    fewer = " fewer --checks," if case.traits.trains else ""
    raise UsageError(
        f"{case.check} of {case.spec.location} needs about {need / GIB:.1f} GiB for its {size.parameters:,} "
        f"parameters, and {free / GIB:.1f} GiB are free; use{fewer} --shrink for a tiny model with the same features, "
        "or --layers N for the real weights of the first N layers"
    )


def needed(case: Case, size: Size, exact: torch.dtype, ranks: int) -> float:
    """In bytes, for the reference and that many ranks. Weights are read in float32."""
    trains, tested, plan = case.traits.trains, dtype_of(case.settings).itemsize, case.plan
    on_ranks: float = ranks * size.parameters * (4 + _ON_A_RANK[trains] * (4 if trains else tested))
    besides = (1 + ranks) * _A_PROCESS + (0 if trains else size.vocabulary * _BYTES_A_WORD)
    if not _is_mapped(case):
        return size.parameters * (tested + _IN_THE_WIDEST_RUN[trains] * exact.itemsize) + on_ranks + besides
    # The reference and the ranks take turns. The built-in splits are known to share the weights out.
    largest = size.largest * _OF_THE_LARGEST[trains]
    if is_trusted(case.settings.parallelizer):
        held = (size.parameters + size.tied * (plan.pp > 1)) * plan.dp * ranks / plan.world_size
        # A checkpoint is loaded unsplit too, and a model is joined again on every rank.
        whole = {"checkpoint": 3, "roundtrip": 2 * ranks}.get(case.check, 0) * size.parameters
        on_ranks = 4 * max(held * _MAPPED[trains] + ranks * largest, whole + largest)
    return max(on_ranks, exact.itemsize * (size.parameters * _MAPPED[trains] + largest)) + besides


def _is_mapped(case: Case) -> bool:
    return case.begins_without_float64 and find_devices(case.settings.device).type == "cpu"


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
