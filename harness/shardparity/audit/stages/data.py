"""Replicas get different samples, ranks that work together get the same, and an epoch covers the data once."""

from collections import defaultdict
from collections.abc import Callable
from itertools import combinations, pairwise

from ..job import Job
from ..pieces import UnjudgeableError
from ..records import Batch, Loader
from ..verdicts import NOTHING, PASS, Judged, mismatch

_SHARD_THE_DATA = "give each replica its own share, as with a DistributedSampler"


def judge(job: Job) -> Judged:
    job.require_known_layout()
    leaders = [ranks[0] for ranks in job.replicas]
    loaders = [loader for rank in leaders for loader in job.records[rank].loaders]
    faults = [_together(job), *(_apart(job, one, other) for one, other in combinations(leaders, 2))]
    faults += [_overlap(own, len(leaders)) for own in _grouped(job, leaders, lambda loader: loader.source)]
    # Where a rank was stopped before it could read its sampler out, the others' shards say nothing of the whole.
    if all(job.records[rank].loaders for rank in leaders):
        faults += [_coverage(own, len(leaders)) for own in _grouped(job, leaders, lambda loader: loader.fingerprint)]
    faults += [_reshuffled(rank, loader) for rank in leaders for loader in job.records[rank].loaders]
    faults += [_repeated_by_workers(job, rank) for rank in leaders]
    if fault := next(filter(None, faults), None):
        return fault
    samples = sum(len(call.samples) for call in job.calls())
    if len(job.records) == 1:
        return Judged(NOTHING, "there is one process, and so nothing is dealt")
    if not (samples or loaders):
        return Judged(NOTHING, "neither a DataLoader nor the model's inputs could be seen")
    if any(_share_a_column(job, one, other) for one, other in combinations(leaders, 2)):
        raise UnjudgeableError("the ranks' streams give the same labels or inputs in every step, so they may be one")
    for loader in (each for each in loaders if each.shuffles and len(each.epochs) == 1):
        if not (loader.was_told_the_epoch or loader.is_read_once):
            raise UnjudgeableError(
                "these steps' samples are dealt rightly, but the sampler has not been told the epoch within a "
                "loop, so a second epoch may repeat the first; call sampler.set_epoch(epoch) before each, or let "
                "--steps reach the second"
            )
    notes = []
    if not loaders and len(leaders) > 1:
        notes.append("no DataLoader with indices was seen, so only these steps' samples were compared")
    return Judged(PASS, values=samples, notes=notes)


def _together(job: Job) -> Judged | None:
    for first, *others in job.replicas:
        for other in others:
            pairs = zip(job.records[first].calls, job.records[other].calls, strict=False)
            if any(one.inputs != two.inputs for one, two in pairs):
                message = (
                    f"ranks {first} and {other} compute each sample together, and were given different inputs; "
                    "deal the data by the data-parallel rank, and seed the ranks of one replica alike"
                )
                return mismatch("inputs", other, message)
    return None


def _apart(job: Job, one: int, other: int) -> Judged | None:
    """Some module's inputs must differ. Another may rightly get the same on every rank, such as a list of prompts."""
    rows: dict[str, dict[int, tuple[list[str], list[str]]]] = defaultdict(lambda: defaultdict(lambda: ([], [])))
    versions = len(job.steps)
    for side, rank in enumerate((one, other)):
        for call in (call for call in job.records[rank].calls if call.samples and call.version < versions):
            rows[call.module][call.version][side].extend(call.samples)
    counts = []
    for steps in (list(own.values()) for own in rows.values()):
        total, shared = sum(len(left) for left, _ in steps), sum(row in right for left, right in steps for row in left)
        are_same = all(sorted(left) == sorted(right) for left, right in steps)
        # Where samples repeat within a replica, they may meet by chance.
        are_unique = len({row for left, _ in steps for row in left}) == total
        if not (are_same or (are_unique and shared * 2 >= total >= 8)):
            return None
        counts.append(f"{shared} of its {total} samples")
    if not counts:
        return None
    return mismatch(
        "samples", other, f"rank {one} gets {counts[0]} in the same step as rank {other} does; {_SHARD_THE_DATA}"
    )


def _grouped(job: Job, ranks: list[int], key: Callable[[Loader], str]) -> list[dict[int, Loader]]:
    """By dataset. A sampler that repeats indices by itself promises no partition, and is left out."""
    groups: dict[str, dict[int, Loader]] = defaultdict(dict)
    for rank in ranks:
        for loader in job.records[rank].loaders:
            if not loader.replaces and len(loader.drawn) - len(set(loader.drawn)) < len(ranks) * loader.batch:
                groups[key(loader)][rank] = loader
    return list(groups.values())


def _overlap(loaders: dict[int, Loader], replicas: int) -> Judged | None:
    drawn = {rank: set(loader.drawn) for rank, loader in loaders.items()}
    # Samplers fill up the last batch.
    if sum(map(len, drawn.values())) - len(set().union(*drawn.values())) < replicas * min(
        each.batch for each in loaders.values()
    ):
        return None
    one, other = max(combinations(drawn, 2), key=lambda pair: len(drawn[pair[0]] & drawn[pair[1]]))
    shared = len(drawn[one] & drawn[other])
    cure = _SHARD_THE_DATA if shared == len(drawn[one]) else "shuffle and split with the same seed on every rank"
    words = f"in one epoch, rank {other} gets {shared} of rank {one}'s {len(drawn[one])} samples too; {cure}"
    return mismatch("shards", other, words)


def _coverage(loaders: dict[int, Loader], replicas: int) -> Judged | None:
    rank, first = next(iter(loaders.items()))
    covered, slack = len(set().union(*(loader.epochs[0] for loader in loaders.values()))), replicas * first.batch
    is_sharded = any("Distributed" in name or "Shard" in name for name in first.samplers)
    is_known = all(loader.is_whole or len(loader.epochs) > 1 for loader in loaders.values())
    if not (is_known and is_sharded and first.length - covered >= slack > abs(covered - first.length / replicas)):
        return None
    cause = "the data is sharded twice; take out one of the samplers, such as your own where a library adds one"
    if len(loaders) < replicas:
        cause = "each rank has a dataset of its own, and takes a share of it; give all the same one, or no sampler"
    return mismatch("coverage", rank, f"an epoch covers {covered} of the {first.length} samples: {cause}")


def _batches(job: Job, rank: int) -> list[Batch]:
    return list(dict.fromkeys(call.batch for call in job.records[rank].calls if call.batch and call.batch.digests))


def _repeated_by_workers(job: Job, rank: int) -> Judged | None:
    for one, two in pairwise(_batches(job, rank)):
        if one.workers > 1 and one.digests == two.digests:
            cure = "shard the IterableDataset by get_worker_info() too"
            return mismatch(
                "samples", rank, f"each of rank {rank}'s {one.workers} workers gives the same batch; {cure}"
            )
    return None


def _share_a_column(job: Job, one: int, other: int) -> bool:
    """A tensor of the batches that changes from step to step, and never from rank to rank."""
    left, right = (list(zip(*(batch.digests for batch in _batches(job, rank)), strict=False)) for rank in (one, other))
    return any(ours == theirs and len(set(ours)) > 1 for ours, theirs in zip(left, right, strict=False))


def _reshuffled(rank: int, loader: Loader) -> Judged | None:
    # A few samples may come in the same order by chance.
    if not (loader.shuffles and len(loader.epochs) > 1 and len(loader.epochs[0]) >= 4):
        return None
    if any(epoch != loader.epochs[0] for epoch in loader.epochs):
        return None
    message = f"the second epoch has the order of the first on rank {rank}; call sampler.set_epoch(epoch) before each"
    return mismatch("order", rank, message)
