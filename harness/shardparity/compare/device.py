"""A bad device raises the noise with the error, so its unsplit run is judged by the CPU's noise too."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import linear

from shardparity.compare.baseline import Baseline
from shardparity.compare.noise import Distance
from shardparity.compare.observation import Measured, Observation
from shardparity.compare.standard import LIMITS, Calibrated
from shardparity.compare.verdict import decide
from shardparity.config.call_kinds import unkeyed
from shardparity.results.result import Outcome, Verdict

# One run's error is a steady measure only over many numbers.
_ENOUGH_ELEMENTS, _ENOUGH_VALUES = 64, 4
# A median varies less than the worst value does. A sound device's stays under 1.5.
_MEDIAN_LIMIT = 2.0
# In roundings of the exact result. Adding four rounded parts costs about 2, and dropping three bits of the inputs 11.
_PRODUCT_LIMIT = 5.0


def judge_device(on_cpu: Baseline, seen: Observation, device: str, by_median: bool) -> Verdict:
    # Numbers alone are compared, since the rest of an output may name its device.
    # Each kind of device has its own list of the operators that autocast narrows.
    apart = {call for call, kinds in seen.calls.items() if "autocast" in kinds}
    names = [name for name in on_cpu.standards if name in seen.values and unkeyed(name)[1] not in apart]
    wanted = replace(on_cpu.observation, values={name: on_cpu.observation.values[name] for name in names})
    own = replace(seen, values={name: seen.values[name] for name in names})
    verdict = decide([Baseline(wanted, on_cpu.standards)], [own])
    verdict = _with_the_median(verdict, on_cpu, own) if by_median else verdict
    if verdict.outcome is not Outcome.MISMATCH:
        return verdict
    message = verdict.message.replace("your model gave", f"{device} gave").replace("the unsplit one", "the CPU")
    return verdict.model_copy(update={"message": f"without any split, {device} differs from the CPU: {message}"})


def _with_the_median(verdict: Verdict, on_cpu: Baseline, seen: Observation) -> Verdict:
    """In 16 bits, a device that drops three bits may keep every value within the limit. It still moves them all."""
    is_settled = verdict.outcome is Outcome.MISMATCH and not verdict.may_be_chance
    if is_settled or not verdict.limit or verdict.limit == LIMITS[torch.float32]:
        return verdict
    excesses = [
        standard.excess(value.tensor)
        for name, value in seen.values.items()
        if isinstance(value, Measured) and value.tensor.numel() >= _ENOUGH_ELEMENTS
        if isinstance(standard := on_cpu.standards[name], Calibrated) and not standard.is_blind
    ]
    if len(excesses) < _ENOUGH_VALUES:
        return verdict
    median = statistics.median(excesses)
    # A result has one limit, so the median goes onto its scale.
    ratio = median / _MEDIAN_LIMIT * verdict.limit
    if median <= _MEDIAN_LIMIT:
        return verdict.model_copy(update={"ratio": max(ratio, verdict.ratio or 0)})
    message = f"the median error of {len(excesses)} values is {median:.3g} times the CPU's (limit {_MEDIAN_LIMIT:g})"
    return Verdict(outcome=Outcome.MISMATCH, message=message, ratio=ratio, limit=verdict.limit, values=verdict.values)


def judge_product(
    dtype: torch.dtype, device: torch.device, name: str, arithmetic: Callable[[], AbstractContextManager[Any]]
) -> Verdict | None:
    """A mismatch if a 16-bit linear layer alone is too far off. A model's other rounding can cover that."""
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=generator).to(dtype) for shape in ((64, 64), (64, 64), (64,))]
    exact, moved = linear(*(each.double() for each in operands)), [each.to(device) for each in operands]
    with arithmetic():
        own = linear(*moved)
    error, rounding = (Distance.of(each.cpu().double() - exact).rms for each in (own, exact.to(dtype)))
    excess, limit = error / rounding, LIMITS[dtype]
    if excess <= _PRODUCT_LIMIT:
        return None
    message = (
        f"without any split, {name} differs from the CPU: a linear layer alone is off by {excess:.3g} times "
        f"the rounding of its result (limit {_PRODUCT_LIMIT:g})"
    )
    return Verdict(outcome=Outcome.MISMATCH, message=message, ratio=excess / _PRODUCT_LIMIT * limit, limit=limit)
