"""A bad device raises the noise with the error, so its unsplit run is judged by the CPU's noise too."""

import statistics
from dataclasses import replace

import torch

from shardparity.compare.baseline import Baseline
from shardparity.compare.observation import Measured, Observation
from shardparity.compare.standard import LIMITS, Calibrated
from shardparity.compare.verdict import decide
from shardparity.config.call_kinds import unkeyed
from shardparity.results.result import Outcome, Verdict

# One run's error is a steady measure only over many numbers.
_ENOUGH_ELEMENTS, _ENOUGH_VALUES = 64, 4
# A median varies less than the worst value does. A sound device's stays under 1.5.
_MEDIAN_LIMIT = 2.0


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
