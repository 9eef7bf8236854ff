"""Replicas begin with equal weights and buffers, and shards do not repeat each other."""

from collections import defaultdict

from ..job import Job
from ..verdicts import MISMATCH, NOTHING, PASS, Difference, Judged, some_of

# Fewer could be equal by design.
_LEAST_DISTINCT = 8


def judge(job: Job) -> Judged:
    job.require_known_layout()
    starts = [record.start | record.frozen.get(0, {}) for record in job.records]
    if len(starts) == 1:
        return Judged(NOTHING, "there is one process, and so no replica to compare with")
    if differing := list(job.disagreements(starts)):
        _, first, other = differing[0]
        message = (
            f"ranks {first} and {other} begin with different values of {some_of([name for name, *_ in differing])}; "
            "seed every rank alike before the model is built, or broadcast from rank 0"
        )
        differences = [Difference(name, rank, f"differs from rank {one}'s") for name, one, rank in differing]
        return Judged(MISMATCH, message, values=len(starts[0]), differences=differences)

    sharded, repeated = _shards(job)
    if len(repeated) * 2 > len(sharded):
        message = (
            f"the shards of {some_of(repeated)} are copies of each other: every rank drew its own from the same seed; "
            "initialize before sharding, or seed the ranks apart for it"
        )
        differences = [Difference(name, 1, "repeats another rank's shard") for name in repeated]
        return Judged(MISMATCH, message, values=len(sharded), differences=differences)
    shared = [name for name in starts[0] if len(_regions(job, name)) < sum(name in own for own in starts)]
    if not (compared := {*shared, *sharded}):
        return Judged(NOTHING, "no two ranks hold the same weight")
    return Judged(PASS, values=len(compared))


def _regions(job: Job, name: str) -> set[object]:
    return {
        own[name].region for record in job.records for own in (record.start, record.frozen.get(0, {})) if name in own
    }


def _shards(job: Job) -> tuple[list[str], list[str]]:
    """The weights that are sharded and not constant, and those of them that have equal shards."""
    digests: dict[str, dict[object, str]] = defaultdict(dict)
    for name, piece in (item for record in job.records for item in record.start.items()):
        if piece.sample.is_floating_point() and len(piece.sample.unique()) >= _LEAST_DISTINCT:
            digests[name][piece.region] = piece.digest
    sharded = [name for name, own in digests.items() if len(own) > 1]
    return sharded, [name for name in sharded if len(set(digests[name].values())) < len(digests[name])]
