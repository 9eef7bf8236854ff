"""How far a recorded value is from the exact one, against how far rounding alone moves it."""

import math
from dataclasses import dataclass, field

import torch

from .pieces import chunks

_TINY = torch.finfo(torch.float32).tiny


def limit_for(dtype: torch.dtype) -> float:
    return 3.0 if torch.finfo(dtype).bits <= 16 else 10.0


@dataclass(frozen=True)
class Distance:
    rms: float = 0.0
    peak: float = 0.0

    @classmethod
    def between(cls, values: torch.Tensor, exact: torch.Tensor | None = None, factor: float = 1.0) -> "Distance":
        """From `exact` times the factor, or from zero. Infinite if anything is not finite."""
        if not values.numel():
            return cls()
        squares, peak = 0.0, 0.0
        targets = None if exact is None else chunks(exact)
        for chunk in chunks(values):
            gap = chunk if targets is None else torch.sub(chunk, next(targets), alpha=factor)
            low, high = gap.aminmax()
            squares, peak = squares + float(gap.dot(gap)), max(peak, -float(low), float(high))
        return cls(math.sqrt(squares / values.numel()), peak) if math.isfinite(squares) else cls(math.inf, math.inf)

    def times(self, factor: float) -> "Distance":
        return Distance(self.rms * factor, self.peak * factor)

    def at_least(self, other: "Distance") -> "Distance":
        return Distance(max(self.rms, other.rms), max(self.peak, other.peak))

    def over(self, noise: "Distance") -> float:
        """The mean dilutes one wrong element, so the largest is judged as well."""
        return max(self.rms / max(noise.rms, _TINY), self.peak / max(noise.peak, _TINY))


@dataclass
class Standard:
    """One value of the unsplit model. Its noise is never less than one unit of rounding."""

    exact: torch.Tensor
    eps: float
    size: Distance = field(init=False)
    noise: Distance = field(init=False)

    def __post_init__(self) -> None:
        self.size = Distance.between(self.exact)
        self.noise = self.size.times(self.eps)

    def add_run(self, values: torch.Tensor) -> None:
        self.noise = self.noise.at_least(Distance.between(values, self.exact))

    def ratio(self, values: torch.Tensor, factor: float = 1.0) -> float:
        return Distance.between(values, self.exact, factor).over(self.noise.times(abs(factor)))

    def is_blind(self, limit: float) -> bool:
        """Whether zeros would pass for a value that is not zero."""
        return 0 < self.size.over(self.noise) <= limit


def fitted_factor(values: torch.Tensor, target: torch.Tensor) -> float | None:
    """By least squares, of `values` over `target`."""
    pairs = [
        (float(one.dot(other)), float(other.dot(other)))
        for one, other in zip(chunks(values), chunks(target), strict=True)
    ]
    squares = sum(square for _, square in pairs)
    return sum(product for product, _ in pairs) / squares if squares else None


def nudged(values: torch.Tensor, eps: float, seed: int) -> torch.Tensor:
    """Each by about one unit of rounding, up or down."""
    signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.int8) * 2 - 1
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.addcmul(values.to(wide), values.to(wide), signs.to(values.device), value=eps * 0.6).to(values.dtype)
