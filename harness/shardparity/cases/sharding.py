"""Shares a run's cases out among the jobs of a CI matrix."""

import hashlib
import heapq
import json
import statistics
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from shardparity.cases.case import Case
from shardparity.system.errors import UsageError


class Share(BaseModel):
    """What a shard's run file says about the whole."""

    index: int
    count: int
    positions: dict[str, int]
    """Where each of this shard's cases stands among all of them."""
    digest: str
    """Of every case and its shard, and of the settings that decide an outcome and are in no id."""


def take_shard(cases: Sequence[Case], shard: str, durations: Mapping[str, float]) -> tuple[list[Case], Share]:
    """The longest case goes to the shard that has least so far, and so on down."""
    index, count = map(int, shard.split("/"))
    if count > len(cases):
        raise UsageError(f"{count} shards are more than the {len(cases)} cases; use fewer")
    costs = _costs(cases, durations)
    loads, owners = [(0.0, 0, number) for number in range(1, count + 1)], {}
    for name in sorted(costs, key=lambda name: (-costs[name], name)):
        load, taken, owners[name] = heapq.heappop(loads)
        heapq.heappush(loads, (load + costs[name], taken + 1, owners[name]))
    deciding = cases[0].settings.model_dump(
        mode="json", include={"strict", "timeout", "recipes", "own_models", "imports", "skip_calls"}
    )
    whole = json.dumps([[(case.id, owners[case.id]) for case in cases], deciding], sort_keys=True)
    positions = {case.id: at for at, case in enumerate(cases) if owners[case.id] == index}
    share = Share(index=index, count=count, positions=positions, digest=hashlib.sha256(whole.encode()).hexdigest())
    return [cases[at] for at in positions.values()], share


def _costs(cases: Sequence[Case], durations: Mapping[str, float]) -> dict[str, float]:
    """A case with no recorded time is estimated, on the scale of those that have one."""
    usual = {case.id: case.traits.cost * case.plan.world_size for case in cases}
    scale = statistics.median([durations[name] / cost for name, cost in usual.items() if name in durations] or [1])
    return {name: durations.get(name, cost * scale) for name, cost in usual.items()}
