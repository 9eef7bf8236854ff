"""The unsplit model's observation, with a standard for each of its float values."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from shardparity.compare.noise import NUDGED_RUNS
from shardparity.compare.observation import Measured, Observation
from shardparity.compare.standard import AllClose, Calibrated, Standard
from shardparity.config.call_kinds import unkeyed
from shardparity.system.errors import UnjudgeableError

# torch.allclose's own defaults, for whichever of the two is not given.
DEFAULT_ATOL, DEFAULT_RTOL = 1e-8, 1e-5
_FEW_ELEMENTS = 16

Observe = Callable[[torch.dtype, int | None], Observation]
"""Observes the unsplit model in a dtype, with its weights nudged by a seed if one is given."""


@dataclass
class Baseline:
    observation: Observation
    standards: dict[str, Standard]

    @property
    def blind(self) -> list[str]:
        return [name for name, standard in self.standards.items() if standard.is_blind]

    def completed_by(self, other: "Baseline") -> "Baseline":
        """With the values of the calls that were made for `other` alone, since they would come out the same."""
        own, theirs = self.observation, other.observation
        # A call of its own may have fewer values, such as one for each of its rows' pictures.
        made = {"", *own.calls}
        is_kept = [key in own.values or unkeyed(key)[1] not in made for key in theirs.values]
        values = dict(itertools.compress(theirs.values.items(), is_kept)) | own.values
        standards = {key: standard for key, standard in other.standards.items() if key in values} | self.standards
        return Baseline(replace(theirs, values=values, parts=[sum(is_kept[:end]) for end in theirs.parts]), standards)


def runs_of(dtype: torch.dtype, exact: torch.dtype, nudges: int = NUDGED_RUNS) -> list[tuple[torch.dtype, int | None]]:
    """The plain run, the exact one and the nudged ones. With no wider dtype, the plain run stands for the exact one."""
    return [(dtype, None), (exact, None), *((dtype, seed) for seed in range(nudges))]


def take_baseline(
    observe: Observe,
    dtype: torch.dtype,
    atol: float | None,
    rtol: float | None,
    exact: torch.dtype = torch.float64,
    nudges: int = NUDGED_RUNS,
) -> Baseline:
    first, *others = runs_of(dtype, exact, nudges)
    plain = observe(*first)
    measured = {name: value for name, value in plain.values.items() if isinstance(value, Measured)}
    if not measured:
        return Baseline(plain, {})
    if atol is not None or rtol is not None:
        tolerances = (DEFAULT_ATOL if atol is None else atol, DEFAULT_RTOL if rtol is None else rtol)
        return Baseline(plain, {name: AllClose(name, value, *tolerances) for name, value in measured.items()})

    def has(run: Observation, name: str) -> bool:
        """A nudged run may leave calls out."""
        call = unkeyed(name)[1]
        return call in run.calls or call not in plain.calls

    together, further = others[: 1 + NUDGED_RUNS], others[1 + NUDGED_RUNS :]
    exact_run, *nudged_runs = [
        replace(plain, values=dict(measured)) if run == first else observe(*run) for run in together
    ]
    standards: dict[str, Calibrated] = {}
    for name, value in measured.items():
        target = _counterpart(exact_run, name, value)
        nudged = [_counterpart(run, name, value) for run in nudged_runs if has(run, name)]
        if exact == dtype and nudges <= NUDGED_RUNS:
            # Of two runs, one is at least half their distance from the exact value. So this noise is never too large.
            nudged = [(each.double() + target.double()) / 2 for each in nudged]
        standards[name] = Calibrated(name, value, target, nudged, dtype)
    # One at a time, so that a close call's further runs are never in memory together.
    for run in itertools.starmap(observe, further):
        for name, value in measured.items():
            if has(run, name):
                standards[name].add_run(_counterpart(run, name, value))
    kinds: dict[str, list[Calibrated]] = defaultdict(list)
    for name, value in measured.items():
        if value.kind:
            kinds[value.kind].append(standards[name])
    for alike in kinds.values():
        _share_floor(alike)
    return Baseline(plain, dict(standards))


def _share_floor(standards: list[Calibrated]) -> None:
    """Three runs say little about a tensor of a few elements, and nothing about one that is zero by cancellation."""
    seeing = [standard for standard in standards if not standard.is_blind]
    if not seeing:
        return
    noises = [standard.noise for standard in seeing]
    usual_share = statistics.median(standard.noise / standard.size for standard in seeing)
    for standard in standards:
        if standard.is_blind:
            standard.raise_noise_to(max(noises))
        else:
            is_small = standard.plain.numel() < _FEW_ELEMENTS
            standard.raise_noise_to(max(standard.size * usual_share, statistics.median(noises) * is_small))


def _counterpart(run: Observation, name: str, plain: Measured) -> torch.Tensor:
    value = run.values.pop(name, None)
    if not (isinstance(value, Measured) and value.tensor.shape == plain.tensor.shape):
        raise UnjudgeableError(f"rounding alone changes the shape of the unsplit model's {unkeyed(name)[0]}", name)
    return value.tensor
