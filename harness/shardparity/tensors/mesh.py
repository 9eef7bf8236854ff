"""Where each rank stands in a plan's mesh."""

import numpy as np

from shardparity.config.plan import Plan


def lines_along(plan: Plan, axis: str) -> list[list[int]]:
    """The groups of ranks that differ in this axis alone."""
    ranks = np.arange(plan.world_size).reshape(tuple(plan.degrees.values()))
    lines: list[list[int]] = (
        np.moveaxis(ranks, list(plan.degrees).index(axis), -1).reshape(-1, plan.degrees[axis]).tolist()
    )
    return lines


def groups_of(plan: Plan, rank: int) -> list[list[int]]:
    """This rank's line along each axis."""
    return [line for axis in plan.degrees for line in lines_along(plan, axis) if rank in line]


def place_along(plan: Plan, axis: str, rank: int) -> int:
    if axis not in plan.degrees:
        return 0
    return int(np.unravel_index(rank, tuple(plan.degrees.values()))[list(plan.degrees).index(axis)])


def replica_of(plan: Plan, rank: int) -> int:
    """Which share of the rows a rank works on."""
    return place_along(plan, "dp", rank) * plan.fsdp + place_along(plan, "fsdp", rank)
