"""What one float value must be, and how near: by calibrated noise, or by classic allclose."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from shardparity.compare.noise import MASK_MAGNITUDE, Distance, noise_of
from shardparity.compare.observation import Measured
from shardparity.core.errors import UnavailableError

LIMITS = {torch.float32: 10.0, torch.bfloat16: 3.0, torch.float16: 3.0}


@dataclass(frozen=True)
class Reading:
    """One region of one value, measured. `ratio` is `error` over `noise`."""

    error: float
    noise: float
    measure: str
    position: int
    """The worst element, as an index into the flattened value."""

    @property
    def ratio(self) -> float:
        if self.noise == 0:
            return 0.0 if self.error == 0 else float("inf")
        return self.error / self.noise


class Standard(ABC):
    """The value is cut into regions that are judged apart, so that neither hides in the other's noise."""

    limit: float

    def __init__(self, name: str, plain: Measured, target: torch.Tensor) -> None:
        self.plain = plain.tensor
        self.target = target.reshape(-1)
        own = self.plain.reshape(-1)
        if own.isnan().any():
            raise UnavailableError(f"the unsplit model's {name} holds NaN")
        padded = torch.zeros_like(own, dtype=torch.bool)
        if plain.padded is not None:
            padded = plain.padded.expand(self.plain.shape).reshape(-1)
        # A fill that depends on the dtype is another number in float64, so the plain run sets the mark.
        filled = own.abs() >= torch.finfo(own.dtype).max / 4
        self.target = torch.where(filled, own.to(self.target.dtype), self.target)
        self.finite = own.isfinite()
        large = own.abs() > MASK_MAGNITUDE
        judged = (~large, large & ~filled, filled & self.finite)
        self._regions = [region & ~padded for region in judged if (region & ~padded).any()]
        self._padding = padded & ~large if (padded & ~large).any() else None

    def read(self, tensor: torch.Tensor) -> Reading | None:
        """The worst region that counts, or None if there is none."""
        readings = [self._read(tensor.reshape(-1), index) for index in range(len(self._regions))]
        return max(readings, key=lambda reading: reading.ratio, default=None)

    def differs_in_padding(self, tensor: torch.Tensor) -> bool:
        return self._padding is not None and self._read(tensor.reshape(-1), -1).ratio > self.limit

    @property
    def is_blind(self) -> bool:
        """Whether zeros would pass in place of the ordinary elements."""
        return not self._regions or self._read(torch.zeros_like(self.plain).reshape(-1), 0).ratio <= self.limit

    @property
    def _every_region(self) -> list[torch.Tensor]:
        return self._regions + ([] if self._padding is None else [self._padding])

    def _difference(self, flat: torch.Tensor, index: int) -> torch.Tensor:
        region = self._every_region[index]
        return (flat[region].double() - self.target[region].double()).abs()

    def _position(self, index: int, within_region: torch.Tensor) -> int:
        return int(self._every_region[index].nonzero()[within_region])

    @abstractmethod
    def _read(self, flat: torch.Tensor, index: int) -> Reading: ...


class Calibrated(Standard):
    def __init__(
        self, name: str, plain: Measured, exact: torch.Tensor, nudged: list[torch.Tensor], dtype: torch.dtype
    ) -> None:
        super().__init__(name, plain, exact.double())
        self.limit = LIMITS[dtype]
        runs = [run.reshape(-1) for run in (self.plain, *nudged)]
        if not all(run[self.finite].isfinite().all() for run in (self.target, *runs)):
            raise UnavailableError(f"the unsplit model's {name} overflows when its weights move by one ulp")
        self._noise = [
            noise_of(self.target[region], [run[region] for run in runs], dtype) for region in self._every_region
        ]

    def _read(self, flat: torch.Tensor, index: int) -> Reading:
        difference = self._difference(flat, index)
        error, noise = Distance.of(difference), self._noise[index]
        position = self._position(index, difference.argmax())
        # The mean dilutes one wrong token, so the largest element is judged as well.
        readings = (
            Reading(error.rms, noise.rms, "RMS error", position),
            Reading(error.peak, noise.peak, "largest error", position),
        )
        return max(readings, key=lambda reading: reading.ratio)


class AllClose(Standard):
    """`torch.allclose` against the plain run, with its tolerance in the place of noise."""

    limit = 1.0

    def __init__(self, name: str, plain: Measured, atol: float, rtol: float) -> None:
        super().__init__(name, plain, plain.tensor)
        self._atol, self._rtol = atol, rtol

    def _read(self, flat: torch.Tensor, index: int) -> Reading:
        difference = self._difference(flat, index)
        allowed = self._atol + self._rtol * self.target[self._every_region[index]].double().abs()
        worst = (difference / allowed).nan_to_num(nan=0.0).argmax()
        return Reading(float(difference[worst]), float(allowed[worst]), "error", self._position(index, worst))
