"""What must hold of dropout masks, however a model is split. Each function says what is wrong, or returns None."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from shardparity.subjects.draws import Mask

# Independent masks share so long a run of gaps between dropped elements less than once in 1e17 tries.
_RUN = 24
_FACTORS = np.random.default_rng(0).integers(1, 2**63, _RUN, dtype=np.uint64)
_DEVIATIONS = 6
_SAME = 1e-5

Ranks = Sequence[Sequence[Mask]]
"""The masks of one pass, on each of the ranks that work on the same rows and layers."""


def wrong_share(masks: Sequence[Mask], unsplit: Sequence[Mask]) -> str | None:
    """Each mask must drop as much as one of the unsplit model's."""

    def fits(mask: Mask, other: Mask) -> bool:
        counts, both = (len(mask.marked), len(other.marked)), np.concatenate([mask.marked, other.marked]).mean()
        spread = math.sqrt(both * (1 - both) * sum(1 / count for count in counts))
        return bool(abs(mask.marked.mean() - other.marked.mean()) <= _DEVIATIONS * spread + 1 / min(counts))

    large = [other for other in unsplit if not other.is_broadcast]
    for mask in masks if unsplit else ():
        if mask.is_broadcast and len(large) == len(unsplit):
            return f"one mask of {len(mask.marked)} elements is spread over an activation of shape {list(mask.shape)}"
        if not any(fits(mask, other) for other in (unsplit if mask.is_broadcast else large or unsplit)):
            shares = sorted(other.marked.mean() for other in large or unsplit)
            return (
                f"{mask.marked.mean():.1%} of an activation of shape {list(mask.shape)} is dropped, "
                f"and {shares[0]:.1%} to {shares[-1]:.1%} in the unsplit model"
            )
    return None


def drawn_apart(ranks: Ranks, unsplit: Sequence[Mask]) -> str | None:
    for these, those in combinations(ranks, 2):
        for at, (this, that) in enumerate(zip(these, those, strict=False)):
            is_one = _is_same_activation(this, that) or (
                _is_whole(at, ranks, unsplit) and this.is_dense and that.is_dense
            )
            if is_one and not np.array_equal(this.marked, that.marked):
                return f"ranks that hold one activation of shape {list(this.shape)} drop different elements of it"
    return None


def shared(ranks: Ranks, unsplit: Sequence[Mask]) -> str | None:
    """Ranks that hold one activation, or terms of one sum, rightly share its mask."""
    owners: dict[int, tuple[int, int, Mask]] = {}
    for rank, at, mask in ((rank, *each) for rank, masks in enumerate(ranks) for each in enumerate(masks)):
        runs, shape = _runs(mask), list(mask.shape)
        if len(np.unique(runs)) < len(runs):
            return f"the mask of an activation of shape {shape} repeats itself"
        for run in runs.tolist():
            first_rank, first_at, first = owners.setdefault(run, (rank, at, mask))
            if first is mask:
                continue
            is_a_term = first_rank != rank and first_at == at and _is_whole(at, ranks, unsplit)
            if is_a_term or _is_same_activation(first, mask):
                break
            if first_rank == rank:
                return f"activations of shapes {list(first.shape)} and {shape} get the same mask"
            return f"ranks give their own parts of an activation, of shapes {list(first.shape)} and {shape}, one mask"
    return None


def repeated(first: Sequence[Mask], second: Sequence[Mask]) -> str | None:
    earlier = set(_every_run(first))
    again = (list(mask.shape) for mask in second if not earlier.isdisjoint(_runs(mask).tolist()))
    return next((f"an activation of shape {shape} gets a mask of the pass before" for shape in again), None)


def redrawn(masks: Sequence[Mask], in_backward: Sequence[Mask]) -> str | None:
    drawn = {mask.marked.tobytes() for mask in masks}
    new = (list(mask.shape) for mask in in_backward if mask.marked.tobytes() not in drawn)
    return next((f"the backward pass draws a new mask for an activation of shape {shape}" for shape in new), None)


def _is_same_activation(this: Mask, that: Mask) -> bool:
    gaps = (abs(one - other) for one, other in zip(this.sketch, that.sketch, strict=True))
    return this.shape == that.shape and max(gaps) <= _SAME * this.sketch[0]


def _is_whole(at: int, ranks: Ranks, unsplit: Sequence[Mask]) -> bool:
    """On every rank, that mask is for an activation of the unsplit model's shape."""
    return all(len(masks) == len(unsplit) and masks[at].shape == unsplit[at].shape for masks in ranks)


def _runs(mask: Mask) -> NDArray[np.uint64]:
    """A hash of each run of gaps, which is the same wherever in a mask a stream of draws begins."""
    gaps = np.diff(np.flatnonzero(mask.marked)).astype(np.uint64)
    if len(gaps) < _RUN or mask.is_broadcast:
        return gaps[:0]
    return np.lib.stride_tricks.sliding_window_view(gaps, _RUN) @ _FACTORS


def _every_run(masks: Sequence[Mask]) -> Iterator[int]:
    return (run for mask in masks for run in _runs(mask).tolist())
