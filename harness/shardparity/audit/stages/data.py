"""Replicas get different samples, ranks that work together get the same, and an epoch covers the data once."""

from collections import defaultdict
from itertools import combinations

from ..job import Job
from ..records import Loader
from ..verdicts import NOTHING, PASS, Judged, mismatch

_SHARD_THE_DATA = "give each replica its own share, as with a DistributedSampler"


def judge(job: Job) -> Judged:
    job.require_known_layout()
    leaders = [ranks[0] for ranks in job.replicas]
    by_dataset: dict[tuple[int | None, str], dict[int, Loader]] = defaultdict(dict)
    for rank in leaders:
        for loader in job.records[rank].loaders:
            by_dataset[loader.length, loader.fingerprint][rank] = loader
    loaders = [loader for own in by_dataset.values() for loader in own.values()]

    faults = [_together(job), *(_apart(job, one, other) for one, other in combinations(leaders, 2))]
    # Where a rank was stopped before it could read its sampler out, the others' shards say nothing of the whole.
    is_complete = all(job.records[rank].loaders for rank in leaders)
    faults += [_dealt(own, len(leaders), is_complete) for own in by_dataset.values()]
    faults += [_reshuffled(rank, loader) for own in by_dataset.values() for rank, loader in own.items()]
    if fault := next(filter(None, faults), None):
        return fault
    samples = sum(len(call.samples) for call in job.calls())
    if len(job.records) == 1:
        return Judged(NOTHING, "there is one process, and so nothing is dealt")
    if not (samples or loaders):
        return Judged(NOTHING, "neither a DataLoader nor the model's inputs could be seen")
    notes = (
        []
        if loaders or len(leaders) == 1
        else ["no DataLoader with indices was seen, so only these steps' samples were compared"]
    )
    if any(each.shuffles and len(each.epochs) == 1 and not each.was_told_the_epoch for each in loaders):
        notes.append("the sampler has not been told the epoch; if it never is, every epoch has the same order")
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


def _dealt(loaders: dict[int, Loader], replicas: int, is_complete: bool) -> Judged | None:
    """Of one dataset. A sampler that repeats indices by itself promises no partition."""
    epochs = {rank: loader.epochs[0] for rank, loader in loaders.items()}
    first = next(iter(loaders.values()))
    # Samplers fill up or drop the last batch.
    slack = replicas * first.batch
    if any(loader.replaces for loader in loaders.values()) or any(
        len(own) - len(set(own)) >= slack for own in epochs.values()
    ):
        return None
    dealt, covered = sum(map(len, epochs.values())), len(set().union(*epochs.values()))
    if dealt - covered >= slack:
        one, other = max(combinations(epochs, 2), key=lambda pair: len({*epochs[pair[0]]} & {*epochs[pair[1]]}))
        shared = len({*epochs[one]} & {*epochs[other]})
        cure = _SHARD_THE_DATA if shared == first.length else "give every rank's sampler the same seed"
        return mismatch(
            "shards",
            other,
            f"in one epoch, ranks {one} and {other} both get {shared} of the {first.length} samples; {cure}",
        )
    is_sharded = any("Distributed" in name or "Shard" in name for name in first.samplers)
    is_known = is_complete and all(loader.is_whole or len(loader.epochs) > 1 for loader in loaders.values())
    length = first.length or 0
    if is_known and is_sharded and length - covered >= slack and abs(covered - length / replicas) < slack:
        message = (
            f"an epoch covers {covered} of the {length} samples: the data is sharded twice; "
            "take out your own sampler or slice, since the library shards the loader"
        )
        return mismatch("coverage", next(iter(loaders)), message)
    return None


def _reshuffled(rank: int, loader: Loader) -> Judged | None:
    # A few samples may come in the same order by chance.
    if not (loader.shuffles and len(loader.epochs) > 1 and len(loader.epochs[0]) >= 4):
        return None
    if any(epoch != loader.epochs[0] for epoch in loader.epochs):
        return None
    message = f"the second epoch has the order of the first on rank {rank}; call sampler.set_epoch(epoch) before each"
    return mismatch("order", rank, message)
