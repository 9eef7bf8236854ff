"""How far rounding alone moves each value of the unsplit model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from shardparity.system.seeds import derive_seed

NUDGED_RUNS, NUDGES_FOR_A_CLOSE_CALL = 2, 8
# A prime, so that no two rows of a matrix begin at the same place in it.
_BLOCK = 262_139


@dataclass(frozen=True)
class Distance:
    rms: float
    peak: float

    @classmethod
    def of(cls, difference: torch.Tensor) -> "Distance":
        """`difference` is in float64, where the square of any narrower float fits."""
        low, high = difference.aminmax()
        length = float(torch.linalg.vector_norm(difference))
        return cls(length / math.sqrt(difference.numel()), max(abs(float(low)), abs(float(high))))


def is_finite(tensor: torch.Tensor) -> bool:
    """A finite sum says so in one pass."""
    return math.isfinite(tensor.sum()) or bool(tensor.isfinite().all())


@torch.no_grad()
def nudge(model: nn.Module, seed: int) -> None:
    """Moves each weight to a neighbouring float, up or down."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "nudge"))
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel() > _BLOCK and weight.is_contiguous() and weight.is_cpu:
            _nudge_in_blocks(weight.view(-1), generator)
        elif weight.is_floating_point():
            up = torch.empty(weight.shape, dtype=torch.bool).random_(generator=generator).to(weight.device)
            weight.copy_(torch.nextafter(weight, torch.where(up, weight * 2, torch.zeros_like(weight))))


def _nudge_in_blocks(values: torch.Tensor, generator: torch.Generator) -> None:
    """A float's neighbours are one more and one less, as integers. Each block takes the same steps."""
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize]
    steps = torch.randint(2, (_BLOCK,), generator=generator, dtype=integers) * 2 - 1
    for block in values.split(_BLOCK):
        block.view(integers).addcmul_(steps[: len(block)], (block != 0).to(integers))


def noise_of(exact: torch.Tensor, runs: Iterable[torch.Tensor], dtype: torch.dtype, stored_as: torch.dtype) -> Distance:
    """The farthest that any run strays from `exact`, and never less than one ulp of the tested `dtype`."""
    size, ulp = Distance.of(exact), torch.finfo(dtype).eps
    floor = Distance(size.rms * ulp, size.peak * ulp)
    distances = [floor, *(Distance.of(run - exact) for run in runs)]
    least = max(torch.finfo(stored_as).tiny, torch.finfo(torch.float32).tiny)
    return Distance(max(least, *(each.rms for each in distances)), max(least, *(each.peak for each in distances)))
