"""Joins the run files of shards into the file that one unsharded run would have written."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from shardparity.cases.sharding import Share
from shardparity.results.run_file import Run
from shardparity.results.sources import combined
from shardparity.system.errors import UsageError, some_of

# Machines of one pool may differ in these.
_INCIDENTAL = {"cores", "processor"}


def merge(runs: Sequence[Run], path: Path) -> Run:
    first, by_index = runs[0], dict[int, tuple[Run, Share]]()
    for run in runs:
        share = _share_of(run)
        if share.digest != _share_of(first).digest:
            raise UsageError(
                f"{run.path} is from another configuration than {first.path}; "
                "give every shard the same settings, N and --durations"
            )
        if key := first_difference(run.environment, first.environment):
            own, other = run.environment.get(key), first.environment.get(key)
            raise UsageError(
                f"{run.path} has the {key} {own}, and {first.path} {other}; merge shards of one environment"
            )
        if share.index in by_index:
            raise UsageError(
                f"shard {share.index} is doubled, in {by_index[share.index][0].path} and {run.path}; give one"
            )
        if sorted(result.id for result in run.results) != sorted(share.positions):
            raise UsageError(
                f"{run.path} has {len(run.results)} of its {len(share.positions)} results; run that shard again"
            )
        by_index[share.index] = run, share
    if missing := [f"{index}/{share.count}" for index in range(1, share.count + 1) if index not in by_index]:
        raise UsageError(f"shards are missing: {some_of(missing)}; give their run files too")
    placed = {share.positions[result.id]: result for run, share in by_index.values() for result in run.results}
    started = min(run.started for run in runs)
    whole = Run(path, first.environment, [placed[position] for position in sorted(placed)], started, complete=True)
    if all(run.sources is not None and run.digest == first.digest for run in runs):
        whole.digest, whole.sources = first.digest, reduce(combined, (run.sources or {} for run in runs))
    return whole


def first_difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """Between two environments."""
    return min(
        (key for key in (one.keys() | other.keys()) - _INCIDENTAL if one.get(key) != other.get(key)), default=None
    )


def _share_of(run: Run) -> Share:
    if run.shard is None:
        raise UsageError(f"{run.path} is no shard; merge takes the files of runs with --shard I/N")
    return run.shard
