"""Judges a tensor that a rank recorded against the reference's, of which it may be any piece or one term of a sum."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from shardparity.compare.observation import Measured
from shardparity.compare.padding import padded_positions, padded_rows
from shardparity.compare.patterns import nearest_rows
from shardparity.compare.standard import Calibrated
from shardparity.diagnosis.trace import Call, Episode, Side
from shardparity.system.errors import UnavailableError
from shardparity.tensors.contents import ordinary
from shardparity.tensors.sequences import SequenceShard, possible_shards

Select = Callable[[torch.Tensor], torch.Tensor]
_MOST_PAIRS = 2**22
_MOST_OFFSETS = 64


@dataclass
class Runs:
    """One episode of the unsplit model."""

    plain: Episode
    exact: Episode
    nudged: list[Episode]


@dataclass
class Match:
    standard: Calibrated
    wanted: Measured
    own: torch.Tensor


def best_match(
    every: list[Runs],
    path: str,
    key: tuple[Side, str],
    versions: list[torch.Tensor],
    dtype: torch.dtype,
    shard: SequenceShard | None = None,
) -> Match | None:
    """Among all of the reference's calls of that module, since ranks may cut and order their calls as they like.

    `versions` are the same tensor at each scale that it may rightly have.
    """
    candidates = [
        (_distance(own, select(whole)), runs, call, select, own)
        for runs in every
        for call in runs.plain.calls.get(path, ())
        if (whole := call.tensors.get(key)) is not None
        for version in versions
        for own, select in _cuts(version, whole, shard)
    ]
    if not candidates:
        return None
    _, runs, call, select, own = min(candidates, key=lambda candidate: candidate[0])
    whole = call.tensors[key]
    others = [_counterpart(episode, call, key) for episode in (runs.exact, *runs.nudged)]
    if any(other is None or other.shape != whole.shape for other in others):
        return None
    exact, *nudged = (select(other) for other in others if other is not None)
    inputs = next(given for root, given in reversed(runs.plain.inputs.items()) if root.start <= call.start)
    padded = padded_positions(whole, inputs, per_token=False)
    wanted = Measured(
        select(whole),
        None if padded is None else select(padded.expand(whole.shape)),
        padded_rows=padded_rows(inputs) if own.shape[:1] == whole.shape[:1] else None,
    )
    try:
        standard = Calibrated(path, wanted, exact, nudged, dtype)
    except UnavailableError:
        return None
    return None if standard.is_blind else Match(standard, wanted, own)


def sequence_shard(every: list[Runs], own: Episode, rank: int, ranks: int) -> SequenceShard | None:
    """The positions that a rank works on, by the first tensor of which it has a part: mostly the embedded tokens."""
    calls = sorted((each[0] for each in own.calls.values()), key=lambda call: call.end)
    for call, key, tensor in [(each, *item) for each in calls for item in each.tensors.items()]:
        theirs = (other.tensors.get(key) for runs in every for other in runs.plain.calls.get(call.path, ()))
        fits = [
            (_distance(part, select(whole)), shard)
            for whole in theirs
            if whole is not None and whole.ndim == tensor.ndim and len(axes := _differing(tensor, whole)) == 1
            for shard in possible_shards(tensor.shape[axes[0]], whole.shape[axes[0]], rank, ranks)
            for part, select in _cuts(tensor, whole, shard)
        ]
        if fits:
            return min(fits, key=lambda each: each[0])[1]
    return None


def _cuts(own: torch.Tensor, whole: torch.Tensor, shard: SequenceShard | None) -> Iterator[tuple[torch.Tensor, Select]]:
    """Along the sequence, a rank must have its own positions, and not just any that look alike."""
    sizes = list(zip(own.shape, whole.shape, strict=False))
    if shard is None or own.ndim != whole.ndim or (len(shard.positions), shard.length) not in sizes:
        own = own.reshape(whole.shape) if own.numel() == whole.numel() else own
        yield from ((own, select) for select in _selections(own, whole))
        return
    axis, real = sizes.index((len(shard.positions), shard.length)), shard.positions[shard.is_real]
    own = own.index_select(axis, shard.is_real.nonzero()[:, 0])
    # The unsplit model may have one row of positions for all.
    rows = [part if size == 1 else -1 for part, size in zip(own.shape, whole.shape, strict=True)]

    def along(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.index_select(axis, real).expand(rows)

    for select in _selections(own, along(whole)):
        yield own, lambda tensor, select=select: select(along(tensor))  # type: ignore[misc]


def _differing(own: torch.Tensor, whole: torch.Tensor) -> list[int]:
    return [axis for axis in range(own.ndim) if own.shape[axis] != whole.shape[axis]]


def _counterpart(episode: Episode, call: Call, key: tuple[Side, str]) -> torch.Tensor | None:
    calls = episode.calls.get(call.path, [])
    return calls[call.number].tensors.get(key) if call.number < len(calls) else None


def _distance(own: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((ordinary(own) - ordinary(wanted)).square().mean())


def _selections(own: torch.Tensor, whole: torch.Tensor) -> Iterator[Select]:
    """The ways that `own` may be cut from `whole`: along one axis by any rule, and along another as a run."""
    if own.ndim != whole.ndim or any(part > size for part, size in zip(own.shape, whole.shape, strict=True)):
        return
    axes = _differing(own, whole)
    if not axes:
        yield lambda tensor: tensor
    elif len(axes) == 1:
        yield _by_content(own, whole, axes[0], lambda tensor: tensor)
    elif len(axes) == 2:
        length = own.shape[axes[0]]
        for start in range(min(_MOST_OFFSETS, whole.shape[axes[0]] - length + 1)):
            yield _by_content(own, whole, axes[1], _run_of(axes[0], start, length))


def _run_of(axis: int, start: int, length: int) -> Select:
    return lambda tensor: tensor.narrow(axis, start, length)


def _by_content(own: torch.Tensor, whole: torch.Tensor, axis: int, first: Select) -> Select:
    length, size = own.shape[axis], whole.shape[axis]
    if length * size <= _MOST_PAIRS:
        indices = nearest_rows(own, first(whole), axis)
    else:
        indices = nearest_rows(own.narrow(axis, 0, 1), first(whole), axis).clamp(max=size - length) + torch.arange(
            length
        )
    return lambda tensor: first(tensor).index_select(axis, indices)
