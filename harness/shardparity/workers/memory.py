"""Whether a checkpoint's cases will fit in memory, worked out from its config before any weights are read."""

import math
import os

import torch

from shardparity.cases.case import Case
from shardparity.cases.checks import CHECKS
from shardparity.catalog.build import skeleton
from shardparity.config.call_kinds import is_skipped
from shardparity.config.parallelizers import is_trusted
from shardparity.system.errors import UsageError
from shardparity.system.memory import GIB, free_memory
from shardparity.workers.checks import varied_calls
from shardparity.workers.devices import find_devices
from shardparity.workers.model_size import Size
from shardparity.workers.models import dtype_of

_A_PROCESS = 0.3 * GIB
# Each is by whether the check trains, which adds gradients and optimizer states. These two count copies of the weights.
_IN_THE_WIDEST_RUN = {False: 1, True: 8}
_ON_A_RANK = {False: 1, True: 6}
# The figures below are fitted to what `benchmarks/real_weights.py` measures. Most are bytes for one unit of a `Size`.
# Copies of the largest weight, in each process that trains.
_OF_THE_LARGEST = 3
# The logits of all short calls are kept for the verdict, and a long call's only while it runs.
_KEPT_LOGIT, _TOKENS_OF_SHORT_CALLS, _LONG_LOGIT, _DIFFERENTIATED_LOGIT = 18, 700, 15, 29
# For a backward pass over all the usual rows in flight, and over one long row.
_USUAL_ROWS, _LONG_ROW = 810, 121
# A backward pass frees its activations as the gradients appear, so a long row meets only this share of the copies.
_BESIDE_A_LONG_ROW = 0.53
# Outside training, a decoder returns its cache of the encoder's states. In `forward`, several are kept.
_CACHED, _CACHED_IN_FORWARD, _LONG_CACHE = 350, 630, 36
_HIDDEN_STATES, _CONVOLVED, _LONG_CONVOLVED = 110, 4700, 3
# Copies of the weights in a replica's buckets of gradients.
_IN_BUCKETS = 2.2
# What FSDP adds to a rank: its own code, and by whether the check trains, gathered copies of the largest weight.
_FOR_FSDP, _GATHERED = 0.1 * GIB, {False: 1.5, True: 3.5}
# A widened model is not mapped, so the copies that a training check makes of it count too.
_UNMAPPED_COPIES = 2
_SMALLEST_TRACE, _LARGEST_TRACE = 2**24, 2**29
# A rank's trace is held by the rank, in its message and by the reference.
_UNSPLIT_TRACES, _COPIES_OF_A_RANKS_TRACE = 4, 3


def exact_dtypes(cases: list[Case]) -> list[str]:
    """For cases of one checkpoint, the dtype that each is to be judged against."""
    size = _size_of(cases[0])
    return [str(_widest_that_fits(case, size)).removeprefix("torch.") if size else "float64" for case in cases]


def _size_of(case: Case) -> Size | None:
    try:
        return Size.of(skeleton(case.spec))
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
        f"parameters, and {free / GIB:.1f} GiB are free; use{fewer} --shrink for a tiny model with the same features, "
        "or --layers N for the real weights of the first N layers"
    )


def room_for_a_trace(case: Case) -> int:
    """A diagnosis of real weights takes only the memory that the check itself leaves free."""
    if not (case.spec.is_checkpoint and (size := _size_of(case))):
        return _LARGEST_TRACE
    ranks, free = _places(case)[0]
    exact = torch.float32 if _is_mapped(case) else getattr(torch, case.exact)
    traces = _UNSPLIT_TRACES * case.plan.replicas + _COPIES_OF_A_RANKS_TRACE * case.plan.world_size
    room = int(free - needed(case, size, exact, ranks)) // traces
    return min(max(room, _SMALLEST_TRACE), _LARGEST_TRACE)


def needed(case: Case, size: Size, exact: torch.dtype, ranks: int) -> float:
    """In bytes, for the reference and that many ranks. Weights are read in float32."""
    trains, tested, plan = case.traits.trains, dtype_of(case.settings).itemsize, case.plan
    on_ranks: float = ranks * size.parameters * (4 + _ON_A_RANK[trains] * (4 if trains else tested))
    processes, widening = (1 + ranks) * _A_PROCESS, exact.itemsize / 4
    if not _is_mapped(case):
        unsplit = size.parameters * (tested + _IN_THE_WIDEST_RUN[trains] * exact.itemsize) / widening
        return processes + _peak(case, size, on_ranks, ranks) + widening * _peak(case, size, unsplit, 1)
    # The built-in splits are known to share the weights out.
    copies, whole = case.traits.copies, 4 * size.parameters
    if is_trusted(case.settings.parallelizer):
        held = (whole + 4 * size.tied * (plan.pp > 1)) * plan.dp * ranks / plan.world_size
        joined = copies * ranks * whole + held * (plan.world_size > plan.pp)
        on_ranks = joined if "deparallelize" in case.traits.needs_methods else copies * held
        on_ranks += _IN_BUCKETS * held * (plan.dp > 1)
    on_ranks += ranks * (_FOR_FSDP + 4 * size.largest * _GATHERED[trains]) * (plan.fsdp > 1)
    unsplit = _peak(case, size, CHECKS[case.traits.noise_from or case.check].copies * whole, 1)
    unsplit += _UNMAPPED_COPIES * whole * (trains and widening > 1)
    # The reference and the ranks take turns.
    return processes + max(_peak(case, size, on_ranks, ranks), widening * unsplit)


def _peak(case: Case, size: Size, weights: float, processes: int) -> float:
    """Of processes that hold that many bytes of weights, gradients and optimizer states, while they make the calls."""
    # Ranks that are not stages of a pipeline each have activations of their own.
    times, lengths = math.ceil(processes / case.plan.pp), [row.tokens for row in varied_calls(case.check)]
    tokens = 0 if is_skipped("long", case.settings.skip_calls) else size.tokens(max(lengths, default=0))
    if case.traits.trains:
        usual = 4 * processes * size.largest * _OF_THE_LARGEST + times * size.activations * _USUAL_ROWS
        long = tokens * (size.vocabulary * _DIFFERENTIATED_LOGIT + times * size.depth * _LONG_ROW)
        return max(weights + usual, _BESIDE_A_LONG_ROW * weights + long)
    is_forward = case.traits.covers_every_argument
    cached = size.has_an_encoder * size.activations * (_CACHED_IN_FORWARD if is_forward else _CACHED)
    usual = times * (cached + is_forward * size.activations * _HIDDEN_STATES + size.convolved * _CONVOLVED)
    kept = size.vocabulary * _TOKENS_OF_SHORT_CALLS * _KEPT_LOGIT
    a_token = size.vocabulary * _LONG_LOGIT + size.has_an_encoder * size.depth * _LONG_CACHE
    return weights + usual + is_forward * (kept + tokens * (a_token + times * size.convolved * _LONG_CONVOLVED))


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
