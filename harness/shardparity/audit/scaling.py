"""What a script does to its gradients by hand, between the last backward pass and the clipping or the step."""

import functools
import math
from dataclasses import dataclass

import torch

from .job import Step
from .noise import Distance, fitted_factor
from .pieces import norm_of

_UNITS_OF_ROUNDING = 4


@dataclass
class Scaling:
    factors: list[dict[str, float]]
    """By rank and weight."""
    slack: float

    def of_rank(self, rank: int) -> float | None:
        """None if it differs between the weights."""
        own = sorted(self.factors[rank].values()) or [1.0]
        return own[len(own) // 2] if own[-1] - own[0] <= self.slack * abs(own[-1]) else None

    @property
    def is_by_weight(self) -> bool:
        return any(self.of_rank(rank) is None for rank in range(len(self.factors)))

    @property
    def common(self) -> float | None:
        own = [self.of_rank(rank) for rank in range(len(self.factors))]
        known = [factor for factor in own if factor is not None]
        return known[0] if len(known) == len(own) and max(known) - min(known) <= self.slack * max(known) else None


@functools.lru_cache(maxsize=1)
def scaling_of(step: Step) -> Scaling | None:
    """None if the gradients are as they were left, or have changed in some other way, as by an all-reduce."""
    factors, eps = [], 0.0
    for update in step.updates:
        factors.append(own := dict[str, float]())
        for name, piece in update.raw.items():
            if name not in update.left or update.left[name].addends != piece.addends:
                return None
            eps, left = max(eps, torch.finfo(piece.sample.dtype).eps), update.left[name].sample
            factor = fitted_factor(piece.sample, left)
            noise = Distance.between(piece.sample).times(eps)
            if not Distance.between(piece.sample, left, factor or 0).over(noise) <= _UNITS_OF_ROUNDING:
                return None
            own |= {} if factor is None else {name: factor}
    is_scaled = any(factor != 1 for own in factors for factor in own.values())
    return Scaling(factors, max(1e-5, _UNITS_OF_ROUNDING * eps)) if is_scaled else None


def threshold_reached(step: Step) -> float | None:
    """The gradient's norm, if it is a round number, as it is after clipping by hand."""
    job, raw = step.job, [update.raw for update in step.updates]
    if job.no_replay:
        return None
    names = dict.fromkeys(name for own in raw for name in own)
    norm = math.hypot(*(norm_of(job.store.get(piece)) for name in names for piece in job.pieces(raw, name, 0)))
    rounded = float(f"{norm:.2g}")
    return rounded if norm and abs(norm / rounded - 1) < 5e-5 else None
