"""What one float value must be, and how near: by calibrated noise, or by classic allclose."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from shardparity.compare.noise import Distance, is_finite, noise_of
from shardparity.compare.observation import Measured
from shardparity.config.call_kinds import unkeyed
from shardparity.system.errors import UnjudgeableError
from shardparity.tensors.contents import MASK_MAGNITUDE

LIMITS = {torch.float32: 10.0, torch.bfloat16: 3.0, torch.float16: 3.0}


@dataclass(frozen=True)
class Gap:
    """How far one region of a value is from its target."""

    error: float
    noise: float
    measure: str
    locate: Callable[[], int]
    """Finds the worst element, as an index into the flattened value."""

    @property
    def ratio(self) -> float:
        if self.noise == 0:
            return 0.0 if self.error == 0 else float("inf")
        return self.error / self.noise


class Region:
    """Elements of a flattened value that are judged together."""

    def __init__(self, members: torch.Tensor | None = None, width: int = 1) -> None:
        """Each of the `members` stands for a run of `width` elements."""
        self._indices = None if members is None or members.all() else members.nonzero().view(-1)
        self._shape = (-1, width) if width > 1 else (-1,)
        self._width = width

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        own = tensor if self._indices is None else tensor.reshape(self._shape).index_select(0, self._indices)
        return own.reshape(-1).double()

    def position(self, member: torch.Tensor) -> int:
        run, within = divmod(int(member), self._width)
        return int(member) if self._indices is None else int(self._indices[run]) * self._width + within


class Standard(ABC):
    """A value is cut into regions, so that ordinary elements cannot hide in the noise of masks or padding."""

    limit: float

    def __init__(self, name: str, plain: Measured, target: torch.Tensor) -> None:
        own = self.plain = plain.tensor
        self._target, self._regions = target, [Region()]
        self._padding: Region | None = None
        is_ordinary = own.numel() and all(abs(float(end)) <= MASK_MAGNITUDE for end in own.aminmax())
        # Most values, such as the thousands of gradients, are all one region.
        if is_ordinary and plain.padded is None:
            return
        if is_ordinary and plain.padded is not None and plain.padded.shape[-1:] == (1,):
            rows, width = plain.padded.expand(*own.shape[:-1], 1), own.shape[-1]
            self._regions, self._padding = list(filter(None, [_region(~rows, width)])), _region(rows, width)
        else:
            self._cut_into_regions(name, plain, target)

    def _cut_into_regions(self, name: str, plain: Measured, target: torch.Tensor) -> None:
        own = plain.tensor
        if own.isnan().any():
            raise UnjudgeableError(f"the unsplit model's {unkeyed(name)[0]} holds NaN", name)
        padded = torch.tensor(False) if plain.padded is None else plain.padded
        # A fill that depends on the dtype is another number in float64, so the plain run sets the mark.
        filled = own.abs() >= torch.finfo(own.dtype).max / 4
        self._target = torch.where(filled, own.to(target.dtype), target) if filled.any() else target
        large = own.abs() > MASK_MAGNITUDE
        judged = (~large, large & ~filled, filled & own.isfinite())
        self._regions = [region for members in judged if (region := _region(members & ~padded))]
        self._padding = _region(padded & ~large)

    def gap(self, tensor: torch.Tensor) -> Gap | None:
        """In the worst region that counts, or None if there is none."""
        return max((self._gap(tensor, region) for region in self._regions), key=lambda gap: gap.ratio, default=None)

    def accepts(self, tensor: torch.Tensor) -> bool:
        return all(self._gap(tensor, region).ratio <= self.limit for region in self._regions)

    def differs_in_padding(self, tensor: torch.Tensor) -> bool:
        return self._padding is not None and self._gap(tensor, self._padding).ratio > self.limit

    @cached_property
    def is_blind(self) -> bool:
        """Whether zeros would pass in place of the ordinary elements."""
        return not self._regions or self._gap(torch.zeros_like(self.plain), self._regions[0]).ratio <= self.limit

    @abstractmethod
    def _gap(self, tensor: torch.Tensor, region: Region) -> Gap: ...


class Calibrated(Standard):
    def __init__(
        self, name: str, plain: Measured, exact: torch.Tensor, nudged: list[torch.Tensor], dtype: torch.dtype
    ) -> None:
        super().__init__(name, plain, exact)
        self.limit = LIMITS[dtype]
        self._judged: list[tuple[weakref.ref[torch.Tensor], dict[Region, Distance]]] = []
        self._name, self._dtype = name, dtype
        self._require_finite(self._target, *nudged)
        self._noise = self._noise_in([run for run in (self.plain, *nudged) if run is not self._target])

    def add_run(self, nudged: torch.Tensor) -> None:
        self._require_finite(nudged)
        for region, new in self._noise_in([nudged]).items():
            old = self._noise[region]
            self._noise[region] = Distance(max(old.rms, new.rms), max(old.peak, new.peak))

    def _require_finite(self, *runs: torch.Tensor) -> None:
        if not all(is_finite(run) or (run.isfinite() | self.plain.isinf()).all() for run in runs):
            reason = f"the unsplit model's {unkeyed(self._name)[0]} is not finite in float64 or with nudged weights"
            raise UnjudgeableError(reason, self._name)

    def _noise_in(self, runs: list[torch.Tensor]) -> dict[Region, Distance]:
        return {
            region: noise_of(region.of(self._target), map(region.of, runs), self._dtype, self.plain.dtype)
            for region in (*self._regions, self._padding)
            if region
        }

    def _errors_of(self, tensor: torch.Tensor) -> dict[Region, Distance]:
        """Those found so far. Ranks mostly have equal values, and each is judged again whenever runs are added."""
        for judged, errors in self._judged:
            other = judged()
            if other is tensor or (other is not None and torch.equal(other, tensor)):
                return errors
        self._judged = [*(each for each in self._judged if each[0]() is not None), (weakref.ref(tensor), {})]
        return self._judged[-1][1]

    @cached_property
    def size(self) -> float:
        """The RMS of the ordinary elements."""
        return Distance.of(self._regions[0].of(self._target)).rms if self._regions else 0.0

    @property
    def noise(self) -> float:
        return self._noise[self._regions[0]].rms

    def excess(self, tensor: torch.Tensor) -> float:
        """The RMS error of the ordinary elements over the plain run's, which is usually a third of the noise."""
        region = self._regions[0]
        error, plain = (Distance.of(region.of(each) - region.of(self._target)).rms for each in (tensor, self.plain))
        return error / max(plain, self.noise / 3)

    def raise_noise_to(self, floor: float) -> None:
        for region in self._regions[:1]:
            noise = self._noise[region]
            self._noise[region] = Distance(max(noise.rms, floor), max(noise.peak, floor))
        # It may have become blind by this.
        vars(self).pop("is_blind", None)

    def _gap(self, tensor: torch.Tensor, region: Region) -> Gap:
        def difference() -> torch.Tensor:
            return region.of(tensor) - region.of(self._target)

        def position() -> int:
            return region.position(difference().abs().argmax())

        known = self._errors_of(tensor)
        if region not in known:
            known[region] = Distance.of(difference())
        error, noise = known[region], self._noise[region]

        # The mean dilutes one wrong token, so the largest element is judged as well.
        gaps = (
            Gap(error.rms, noise.rms, "RMS error", position),
            Gap(error.peak, noise.peak, "largest error", position),
        )
        return max(gaps, key=lambda gap: gap.ratio)


class AllClose(Standard):
    """`torch.allclose` against the plain run, with its tolerance in the place of noise."""

    limit = 1.0

    def __init__(self, name: str, plain: Measured, atol: float, rtol: float) -> None:
        super().__init__(name, plain, plain.tensor)
        self._atol, self._rtol = atol, rtol

    def _gap(self, tensor: torch.Tensor, region: Region) -> Gap:
        target = region.of(self._target)
        difference, allowed = (region.of(tensor) - target).abs(), self._atol + self._rtol * target.abs()
        worst = (difference / allowed).nan_to_num(nan=0.0).argmax()
        return Gap(float(difference[worst]), float(allowed[worst]), "error", lambda: region.position(worst))


def _region(members: torch.Tensor, width: int = 1) -> Region | None:
    return Region(members.reshape(-1), width) if members.any() else None
