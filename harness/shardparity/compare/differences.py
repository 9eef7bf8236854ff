"""Compares one rank's observation with the baseline: structure first, then values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardparity.compare.baseline import Baseline
from shardparity.compare.noise import is_finite
from shardparity.compare.observation import Fault, Measured, Observation
from shardparity.compare.standard import AllClose, Standard
from shardparity.results.result import Finding
from shardparity.tensors.contents import as_bytes


@dataclass
class Differences:
    failed: list[Finding] = field(default_factory=list)
    passed: list[Finding] = field(default_factory=list)
    """The float values that are within their limit."""
    in_padding: list[str] = field(default_factory=list)


def compare(baseline: Baseline, seen: Observation, rank: int) -> Differences:
    found = Differences()
    wanted = {name: value for name, value in baseline.observation.values.items() if not seen.waives(name)}

    def fail(name: str, message: str, **facts: Any) -> None:
        found.failed.append(Finding.about(name, rank=rank, message=message, **facts))

    for name, value in wanted.items():
        if name not in seen.values:
            fail(name, f"is missing; the unsplit model has {_summary(value)}")
        elif isinstance(seen.values[name], Fault):
            fail(name, str(seen.values[name]))
        elif _structure(seen.values[name]) != _structure(value):
            fail(name, f"is {_summary(seen.values[name])}; the unsplit model has {_summary(value)}")
    for name, value in seen.values.items():
        if name not in wanted:
            fail(name, f"is {_summary(value)}; the unsplit model has no such value")

    misshapen = {finding.key for finding in found.failed}
    for name, value in wanted.items():
        own = seen.values.get(name)
        if name in misshapen:
            continue
        if isinstance(own, Measured):
            _judge(baseline.standards[name], name, own.tensor, rank, found)
        elif isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor) and (facts := _unequal(own, value)):
            fail(name, **facts)
    return found


def _judge(standard: Standard, name: str, tensor: torch.Tensor, rank: int, found: Differences) -> None:
    plain = standard.plain
    if not (is_finite(plain) and is_finite(tensor)):
        broken = torch.where(plain.isfinite(), ~tensor.isfinite(), tensor != plain)
        if broken.any():
            position = broken.nonzero()[0].tolist()
            message = f"NaN or infinity differs in {int(broken.sum())} of {tensor.numel()} elements"
            message += f"; first {_at(position, tensor, plain)}"
            found.failed.append(Finding.about(name, rank=rank, message=message, position=position))
            return
    if gap := standard.gap(tensor):
        facts: dict[str, Any] = {"rank": rank, "ratio": gap.ratio, "error": gap.error, "noise": gap.noise}
        if not gap.ratio <= standard.limit:
            position = _unravel(gap.locate(), tensor)
            against = "the tolerance" if isinstance(standard, AllClose) else "the noise"
            message = (
                f"{gap.measure} {gap.error:.3g} is {gap.ratio:.3g} times {against} {gap.noise:.3g} "
                f"(limit {standard.limit:g}); worst {_at(position, tensor, plain)}"
            )
            found.failed.append(Finding.about(name, message=message, position=position, **facts))
            return
        found.passed.append(Finding.about(name, message="is within the limit", **facts))
    if standard.differs_in_padding(tensor):
        found.in_padding.append(name)


def _unequal(own: torch.Tensor, wanted: torch.Tensor) -> dict[str, Any] | None:
    if own.is_meta or torch.equal(as_bytes(own), as_bytes(wanted)):
        return None
    differing = (as_bytes(own) != as_bytes(wanted)).view(own.numel(), -1).any(1)
    gaps = (own.double() - wanted.double()).abs().reshape(-1).nan_to_num(nan=torch.inf)
    worst = int(torch.where(differing, gaps, -1).argmax())
    position = _unravel(worst, own)
    message = f"{int(differing.sum())} of {own.numel()} elements are not bit-equal; worst {_at(position, own, wanted)}"
    return {"message": message, "position": position, "error": float(gaps[worst])}


def _structure(value: Any) -> Any:
    if isinstance(value, Measured):
        return Measured, _structure(value.tensor)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.is_meta
    # repr tells True from 1, and lets NaN in a config equal itself.
    return repr(value)


def _summary(value: Any) -> str:
    tensor = value.tensor if isinstance(value, Measured) else value
    if isinstance(tensor, torch.Tensor):
        kind = "an empty (meta)" if tensor.is_meta else "a"
        return f"{kind} {str(tensor.dtype).removeprefix('torch.')} tensor of shape {list(tensor.shape)}"
    return f"{value!r:.200}"


def _unravel(index: int, tensor: torch.Tensor) -> list[int]:
    return [int(part) for part in np.unravel_index(index, tuple(tensor.shape))]


def _at(position: list[int], own: torch.Tensor, wanted: torch.Tensor) -> str:
    theirs, right = (f"{each[tuple(position)].item():.8g}" for each in (own, wanted))
    return f"at {position}, where your model gave {theirs}, and the unsplit one {right}"
