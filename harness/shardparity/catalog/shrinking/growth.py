"""How much larger than usual a tiny model must be for a plan to divide it."""

import math
from dataclasses import dataclass

from shardparity.cases.spec import ModelSpec, Source
from shardparity.config.plan import Plan


@dataclass(frozen=True)
class Growth:
    width: int = 1
    """Widths and head counts are multiplied by it, so that every tp rank gets two heads and a key-value head."""
    experts: int = 1
    layers: int = 0
    """The least depth."""


def growth_for(plan: Plan, spec: ModelSpec | None = None) -> Growth:
    if spec and not spec.is_tiny:
        return Growth()
    stages = plan.pp * plan.stages_a_rank if spec and spec.source is Source.SHRUNK else 0
    return Growth(plan.tp // math.gcd(plan.tp, 2), plan.ep // math.gcd(plan.ep, 4), stages if stages > 4 else 0)
