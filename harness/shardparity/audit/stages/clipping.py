"""The norm that gradients are clipped by is the whole gradient's."""

import math
from collections.abc import Iterable

import torch

from ..job import Step
from ..noise import Distance, fitted_factor
from ..pieces import Local, UnjudgeableError, measured
from ..records import Clip, Pieces
from ..scaling import Scaling, scaling_of, threshold_reached
from ..verdicts import MISMATCH, NOTHING, PASS, Difference, Judged, figure, mismatch
from ..weighing import dealing_factor

LIMIT = 10.0


def judge(step: Step) -> Judged:
    step.job.require_known_layout()
    if fault := _out_of_order(step):
        return fault
    if (scaling := scaling_of(step)) and (judged := _by_hand(step, scaling)):
        return judged
    counts = [len(update.clips) for update in step.updates]
    if not max(counts):
        return Judged(NOTHING, "the script was not seen to clip")
    if min(counts) < max(counts):
        lacking = counts.index(min(counts))
        return mismatch(
            "norm", lacking, f"rank {counts.index(max(counts))} clips, and rank {lacking} does not; clip on every rank"
        )
    verdicts = [_clip(step, index, rank) for index in range(counts[0]) for rank in range(len(counts))]
    worst = max(verdicts, key=lambda judged: judged.ratio or 0)
    is_seen = any(clip.has_cut or clip.norm is not None for update in step.updates for clip in update.clips)
    return worst if is_seen or worst.outcome == MISMATCH else Judged(NOTHING, "the gradient stayed below the threshold")


def _out_of_order(step: Step) -> Judged | None:
    job, updates = step.job, step.updates
    for rank, update in enumerate(updates):
        if any(clip.has_cut for clip in update.early_clips):
            message = "the gradient is clipped between micro-batches, by the norm of a part; clip once, before the step"
            return mismatch("order", rank, message)
    if not any(update.has_changed_since_clip for update in updates):
        return None
    first, used = [each.clips[0].before if each.clips else {} for each in updates], [each.used for each in updates]
    if any(job.disagreements(first)) and not any(job.disagreements(used)):
        return mismatch(
            "order", 0, "each rank clips its own gradient before they are averaged; clip after the all-reduce"
        )
    if any(clip.has_cut for update in updates for clip in update.clips):
        return mismatch(
            "order", 0, "the gradient is scaled or changed after it is clipped; clip last, just before the step"
        )
    return None


def _by_hand(step: Step, scaling: Scaling) -> Judged | None:
    factors = [scaling.of_rank(rank) for rank in range(len(step.updates))]
    if (common := scaling.common) is not None:
        if common < 1 and not dealing_factor(step, common, scaling.slack).is_dealt and not step.updates[0].clips:
            if threshold := threshold_reached(step):
                return Judged(
                    PASS, values=len(step.updates[0].raw), notes=[f"the script clips by hand, at {threshold}"]
                )
            raise UnjudgeableError(
                f"the script scales the gradient by {figure(common)} by hand, which may be no clipping"
            )
        return None
    if scaling.is_by_weight:
        if step.updates[0].clips:
            return None
        raise UnjudgeableError("the script scales each weight's gradient by a factor of its own")
    known = [factor or 0 for factor in factors]
    low, high = known.index(min(known)), known.index(max(known))
    message = (
        f"rank {low} scales its gradient by {figure(known[low])}, and rank {high} by {figure(known[high])}: "
        "each takes the norm of its own part; reduce the norm over all shards first"
    )
    return mismatch("norm", low, message)


def _norm(step: Step, held: list[Pieces], names: Iterable[str], rank: int, order: float) -> tuple[float, float]:
    """Exact, and as torch rounds it."""
    job, pieces = step.job, []
    for name in names:
        own = job.pieces(held, name, rank)
        if any(math.isnan(piece.norm) for piece in own):
            stored = job.pieces([update.raw for update in step.updates], name, rank)
            own = [measured(Local(job.store.get(piece), piece.region), order) for piece in stored]
        pieces += own
    norms = torch.tensor([[0, 0], *([piece.norm, piece.rounded_norm] for piece in pieces)], dtype=torch.float64)
    exact, rounded = torch.linalg.vector_norm(norms, order, dim=0).tolist()
    return exact, rounded


def _clip(step: Step, index: int, rank: int) -> Judged:
    clips = [update.clips[index] for update in step.updates]
    clip = clips[rank]
    if clip.threshold != clips[0].threshold:
        message = f"rank {rank} clips at {clip.threshold:g}, and rank 0 at {clips[0].threshold:g}; use one threshold"
        return Judged(MISMATCH, message, math.inf, LIMIT, 1, [Difference("threshold", rank, message)])
    if clip.order is None:
        return _against(
            clip,
            rank,
            {name: piece.sample.clamp(-clip.threshold, clip.threshold) for name, piece in clip.before.items()},
            0,
        )

    # One norm may serve several calls, each of which scales a part of the model.
    own = [each.before for each in clips]
    every = [
        {name: piece for each in reversed(update.clips) for name, piece in each.before.items()}
        for update in step.updates
    ]
    verdicts = []
    for held in (own, every):
        exact, rounded = _norm(step, held, dict.fromkeys(name for each in held for name in each), rank, clip.order)
        if not math.isfinite(exact):
            raise UnjudgeableError("the gradient is not finite")
        verdicts.append(_by_norm(clip, rank, exact, abs(rounded / exact - 1) if exact else 0))
    return min(verdicts, key=lambda judged: judged.ratio or 0)


def _by_norm(clip: Clip, rank: int, norm: float, rounding: float) -> Judged:
    factor = min(1.0, clip.threshold / (norm + 1e-6 / clip.scale))
    judged = _against(
        clip, rank, {name: piece.sample.double() * factor for name, piece in clip.before.items()}, rounding
    )
    # A tensor's norm covers the elements that its sample lacks.
    gaps = [
        abs(clip.after[name].norm / piece.norm / factor - 1)
        for name, piece in clip.before.items()
        if piece.norm and factor
    ]
    judged.ratio = max(judged.ratio or 0, max(gaps, default=0.0) / _noise(clip, rounding))
    if clip.norm is not None and norm:
        judged.ratio = max(judged.ratio or 0, abs(clip.norm / norm - 1) / _noise(clip, rounding))
    if (judged.ratio or 0) <= LIMIT:
        return judged
    after, before = (
        torch.cat([piece.sample.double() for piece in each.values()]) for each in (clip.after, clip.before)
    )
    applied = fitted_factor(after, before) or 1.0
    used = clip.norm if clip.norm is not None else clip.threshold / applied if applied < 1 else None
    own = torch.tensor([piece.norm for piece in clip.before.values()]).norm(clip.order).item()
    if clip.scale != 1:
        words = (
            f"the gradient is clipped while it is still scaled by {clip.scale:g}; call scaler.unscale_(optimizer) first"
        )
    elif used is None:
        words = f"rank {rank} leaves a norm of {figure(norm)} above {clip.threshold:g}; take it over all shards"
    else:
        cause = "it is the norm of this rank's shard" if abs(used / own - 1) < 1e-2 else "it is reduced wrongly"
        words = (
            f"rank {rank} clips by a norm of {figure(used)}, and the whole gradient's is {figure(norm)}: {cause}; "
            "add the squares over all shards, each once"
        )
    return Judged(MISMATCH, words, judged.ratio, LIMIT, judged.values, [Difference("norm", rank, words, judged.ratio)])


def _noise(clip: Clip, rounding: float) -> float:
    """A limit of 10 would be too wide for the units of a 16-bit gradient."""
    eps = max((torch.finfo(piece.sample.dtype).eps for piece in clip.before.values()), default=0.0)
    return max(rounding, 0.3 * eps, 4 * torch.finfo(torch.float32).eps)


def _against(clip: Clip, rank: int, wanted: dict[str, torch.Tensor], rounding: float) -> Judged:
    ratios = {
        name: Distance.between(clip.after[name].sample, values).over(
            Distance.between(values).times(_noise(clip, rounding))
        )
        for name, values in wanted.items()
    }
    name, ratio = max(ratios.items(), key=lambda item: item[1], default=("", 0.0))
    if ratio <= LIMIT:
        return Judged(PASS, "", ratio, LIMIT, len(ratios))
    message = f"the gradient of {name} on rank {rank} is not what clipping at {clip.threshold:g} makes of it"
    return Judged(MISMATCH, message, ratio, LIMIT, len(ratios), [Difference(name, rank, message, ratio)])
