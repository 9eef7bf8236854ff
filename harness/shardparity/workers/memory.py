"""Whether a checkpoint's cases will fit in memory, worked out before any weights are read."""

import math
import os
from dataclasses import replace

import torch

from shardparity.cases.case import Case
from shardparity.cases.checks import CHECKS
from shardparity.config.parallelizers import is_trusted
from shardparity.system.errors import UsageError, one_line
from shardparity.system.memory import GIB, free_memory
from shardparity.workers.devices import find_devices
from shardparity.workers.models import dtype_of
from shardparity.workers.rehearsal import Rehearsal, Size

_MIB = 2**20
# Each pair is by whether the check trains. These two count copies of the weights.
_IN_THE_WIDEST_RUN = {False: 1, True: 8}
_ON_A_RANK = {False: 1, True: 6}
# The figures below are fitted to what `benchmarks/real_weights.py` measures. They exceed what the tensors need,
# since the heap is kept for reuse, and has gaps.
_A_PROCESS = 0.25 * GIB
# A process's heap has slack, which grows with the peak of a plain call between these two sizes.
_SLACK, _WITH_SLACK = {False: 5.63, True: 7.81}, (16 * _MIB, 56 * _MIB)
# Outputs are held by the reference, by the ranks and in their messages. `forward` keeps those of every call.
_OF_ALL_OUTPUTS, _OF_THE_LARGEST_OUTPUT, _OF_A_CALL = 4.23, 2.22, 0.79
# In training: of a micro-batch in flight, and of the largest weight, which the optimizer and the sketches copy.
_OF_A_MICROBATCH, _OF_THE_LARGEST = 1.74, 1.39
# A long row's activations are freed as the gradients appear, so it meets only a share of the weights' copies.
_OF_A_LONG_ROW, _WEIGHTS_BESIDE_IT, _MICROBATCHES_BESIDE_IT = 1.72, 0.33, 3.3
# Copies of the weights in a replica's buckets of gradients.
_IN_BUCKETS = {False: 1.72, True: 2.5}
# What FSDP gathers on a rank: copies of the largest weight in training, and otherwise of a plain call's peak.
_FOR_FSDP = 3.75
# In `forward` under tp, for each rank's joined head.
_FOR_TP = 0.955
# A widened model is not mapped, so the copies that a training check makes of it count too.
_UNMAPPED_COPIES = 2.53
# The rest is for a model whose peak lies above the fit.
_OF_WHAT_IS_FREE = 0.9
_SMALLEST_TRACE, _LARGEST_TRACE = 2**24, 2**29
# A rank's trace is held by the rank, in its message and by the reference.
_UNSPLIT_TRACES, _COPIES_OF_A_RANKS_TRACE = 4, 3


def fitted(cases: list[Case]) -> list[Case]:
    """Cases of one checkpoint, each with the dtype that it is to be judged against."""
    if (rehearsal := _rehearsal_of(cases[0])) is None:
        return cases
    # Where the weights alone are too many, the refusal need not wait for a rehearsal.
    for case in cases:
        _widest_that_fits(case, rehearsal.weights)
    return [_fitted(case, rehearsal) for case in cases]


def _fitted(case: Case, rehearsal: Rehearsal) -> Case:
    size, notes = rehearsal.size(case), list(case.notes)
    exact = str(_widest_that_fits(case, size)).removeprefix("torch.")
    if exact != case.exact:
        notes.append(f"{case.check} is judged against {exact}, since float64 would not fit in memory")
    if not size.usual.peak and rehearsal.failures:
        notes.append(
            f"the memory estimate for {case.spec.location} counts its weights alone, "
            f"since a call without them raised {one_line(rehearsal.failures[0], 120)}"
        )
    return replace(case, exact=exact, notes=tuple(notes))


def _rehearsal_of(case: Case) -> Rehearsal | None:
    try:
        return Rehearsal(case)
    except UsageError:
        raise
    except Exception:
        # Loading it will say why.
        return None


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
        f"parameters, and {free / GIB:.1f} GiB can be spared; use{fewer} --shrink for a tiny model with the same "
        "features, or --layers N for the real weights of the first N layers"
    )


def room_for_a_trace(case: Case) -> int:
    """A diagnosis of real weights takes only the memory that the check itself leaves free."""
    if not (case.spec.is_checkpoint and (rehearsal := _rehearsal_of(case))):
        return _LARGEST_TRACE
    ranks, free = _places(case)[0]
    exact = torch.float32 if _is_mapped(case) else getattr(torch, case.exact)
    traces = _UNSPLIT_TRACES * case.plan.replicas + _COPIES_OF_A_RANKS_TRACE * case.plan.world_size
    room = int(free - needed(case, rehearsal.size(case), exact, ranks)) // traces
    return min(max(room, _SMALLEST_TRACE), _LARGEST_TRACE)


def needed(case: Case, size: Size, exact: torch.dtype, ranks: int) -> float:
    """In bytes, for the reference and that many ranks. Weights are read in float32."""
    trains, tested, plan = case.traits.trains, dtype_of(case.settings).itemsize, case.plan
    on_ranks: float = ranks * size.parameters * (4 + _ON_A_RANK[trains] * (4 if trains else tested))
    least, most = _WITH_SLACK
    slack = _SLACK[trains] * (min(max(size.plain_peak, least), most) - least)
    processes, widening = (1 + ranks) * (_A_PROCESS + slack), exact.itemsize / 4
    if not _is_mapped(case):
        unsplit = size.parameters * (tested + _IN_THE_WIDEST_RUN[trains] * exact.itemsize) / widening
        return processes + _peak(case, size, on_ranks, ranks) + widening * _peak(case, size, unsplit, 1)
    # The built-in splits are known to share the weights out.
    copies, whole = case.traits.copies, 4 * size.parameters
    if is_trusted(case.settings.parallelizer):
        held = (whole + 4 * size.tied * (plan.pp > 1)) * plan.dp * ranks / plan.world_size
        joined = copies * ranks * whole + held * (plan.world_size > plan.pp)
        on_ranks = joined if "deparallelize" in case.traits.needs_methods else copies * held
        on_ranks += _IN_BUCKETS[trains] * held * (plan.dp > 1)
    on_ranks += ranks * _FOR_FSDP * (4 * size.largest if trains else min(size.plain_peak, most)) * (plan.fsdp > 1)
    own = CHECKS[case.traits.noise_from or case.check].copies + _UNMAPPED_COPIES * (trains and widening > 1)
    unsplit = _peak(case, size, own * whole, 1)
    # The reference and the ranks take turns.
    return processes + max(_peak(case, size, on_ranks, ranks), widening * unsplit)


def _peak(case: Case, size: Size, weights: float, processes: int) -> float:
    """Of processes that hold that many bytes of weights, gradients and optimizer states, while they make the calls."""
    # Ranks that are not stages of a pipeline each have activations of their own.
    pipelines, passes = math.ceil(processes / case.plan.pp), [size.usual, *size.further]
    highest = max(each.peak for each in passes)
    if case.traits.trains:
        in_flight = pipelines * (case.microbatches if processes > 1 else 1)
        usual = in_flight * size.usual.kept * _OF_A_MICROBATCH + 4 * processes * size.largest * _OF_THE_LARGEST
        long = max(pipelines, _OF_A_LONG_ROW) * highest + size.usual.kept * _MICROBATCHES_BESIDE_IT
        return max(weights + usual, (_WEIGHTS_BESIDE_IT * weights + long) * bool(size.further))
    # The fit is to two ranks.
    times, kept = max(1, processes / 2), [each.kept for each in passes]
    if not case.traits.covers_every_argument:
        return weights + times * (max(kept) * _OF_THE_LARGEST_OUTPUT + highest * _OF_A_CALL)
    heads = 4 * processes * size.largest * _FOR_TP * (case.plan.tp > 1)
    return weights + heads + times * (sum(kept) * _OF_ALL_OUTPUTS + highest * _OF_A_CALL)


def _is_mapped(case: Case) -> bool:
    return case.begins_without_float64 and find_devices(case.settings.device).type == "cpu"


def _places(case: Case) -> list[tuple[int, float]]:
    """This machine and the device of the unsplit runs: how many ranks each has too, and the bytes to spare."""
    settings, size = case.settings, case.plan.world_size
    ranks = min(size, int(os.environ.get("LOCAL_WORLD_SIZE") or size))
    if settings.memory:
        return [(ranks, settings.memory * GIB)]
    devices = find_devices(settings.device)
    on_device = devices.free_bytes()
    return [
        (ranks, _OF_WHAT_IS_FREE * free_memory()),
        *([] if on_device is None else [(math.ceil(ranks / len(devices.indices)), _OF_WHAT_IS_FREE * on_device)]),
    ]
