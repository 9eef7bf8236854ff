"""On every rank, the raw gradient is the average over replicas of what the script sent back through the model.

A script may also sum, or scale by hand. That is right if it leaves each label with the weight that one device gives it.
"""

import contextlib
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..job import Pass, Step, are_equal
from ..noise import Distance, Standard, fitted_factor
from ..pieces import Piece, UnjudgeableError, sample_of
from ..records import BYPASSED, COMM_HOOK, UNSYNCED
from ..replay import FIT_SAMPLE, Replay, Shares, unrepeatable_draws
from ..scaling import scaling_of, threshold_reached
from ..verdicts import MISMATCH, PASS, SKIP, Difference, Judged, figure, mismatch, some_of
from ..weighing import addends_of, dealing_factor, is_one_devices, scale_of


@dataclass
class Reduction:
    """The verdict, and the share of each pass by which the objective is to be judged."""

    judged: Judged
    shares: Shares
    slack: float = 0.0


def averaged(step: Step, factor: float = 1.0) -> dict[Pass, float]:
    return dict.fromkeys(step.passes, factor / len(step.job.replicas))


def judge(replay: Replay, replay_with: Callable[[Shares], Replay]) -> Reduction:
    step = replay.step
    _require_followed(step)
    raw = _Raw(step)
    if not raw.names:
        raise UnjudgeableError("the optimizer's weights are not the model's, so their gradients cannot be compared")
    factor = raw.factor(replay)
    judged = raw.judged(replay, factor)
    if judged.outcome == PASS and (fault := _filled_with_zeros(replay)):
        return Reduction(fault, averaged(step, factor * raw.by_hand), raw.slack)
    if judged.outcome == PASS:
        return _scaled(replay, judged, factor * raw.by_hand, raw)
    if reason := unrepeatable_draws(step):
        raise UnjudgeableError(reason)
    if _may_clip_each_weight(step):
        raise UnjudgeableError("the script shrinks each weight's gradient by a factor of its own")
    if raw.is_clamped(replay) and not _disagreements(step):
        raise UnjudgeableError("the script clamps the gradient's elements by hand")
    # A script may weigh each replica's gradient by its labels, in place of its loss.
    fitted = raw.fitted_shares(replay)
    if fitted and min(fitted.values()) > 0:
        with contextlib.suppress(UnjudgeableError):
            is_right = is_one_devices(step, addends_of(step, fitted, replay.terms, raw.slack))
            if is_right and (again := raw.judged(replay_with(fitted), 1.0)).outcome == PASS:
                return Reduction(again, fitted, raw.slack)
    judged.message = _cause(step, raw, replay, judged, fitted)
    return Reduction(judged, averaged(step))


def judge_without_replay(step: Step, reason: str) -> Reduction:
    """That the replicas agree is all that can be seen."""
    scaling = scaling_of(step)
    shares = averaged(step, (scaling and scaling.common) or 1.0)
    job, update = step.job, step.updates[0]
    is_comparable = not (job.is_split_by_hand or update.has_changed_since_clip or (scaling and not scaling.common))
    if is_comparable and (differing := _disagreements(step)):
        differences = [Difference(name, rank, f"differs from rank {other}'s") for name, other, rank in differing]
        return Reduction(Judged(MISMATCH, _unreduced(step, differing), differences=differences), shares)
    return Reduction(Judged(SKIP, reason), shares)


def _require_followed(step: Step) -> None:
    if gap := next(filter(None, (step.backward(each).gap for each in step.passes)), None):
        raise UnjudgeableError(gap)
    if not step.passes:
        raise UnjudgeableError("no backward pass was seen to reach the optimizer's weights")
    for update in step.updates:
        if any(clip.has_cut for clip in update.early_clips + update.clips * update.has_changed_since_clip):
            raise UnjudgeableError("the gradient is clipped before it is complete")


def _filled_with_zeros(replay: Replay) -> Judged | None:
    """In the first step, no earlier gradient can have been set to zero. ZeRO's partitions are always filled."""
    step, update = replay.step, replay.step.updates[0]
    if step.number > 1 or len(step.job.replicas) == 1 or _is_under_deepspeed(step):
        return None
    unused = (name for name in update.raw if name not in replay.gradients and name not in step.job.loose)
    if not (moved := [name for name in unused if not are_equal(update.before[name], update.after[name])]):
        return None
    message = (
        f"no rank uses {some_of(moved)}, and a gradient of zeros lets the optimizer's weight decay move them; "
        "leave a gradient None where it is None on every rank"
    )
    return mismatch(moved[0], 0, message)


def _is_under_deepspeed(step: Step) -> bool:
    return any(label.startswith("DeepSpeed") for label in step.job.wrappers)


def _may_clip_each_weight(step: Step) -> bool:
    if not ((scaling := scaling_of(step)) and scaling.is_by_weight) or _disagreements(step):
        return False
    cuts = [factor for own in scaling.factors for factor in own.values() if factor != 1]
    return all(0 < factor < 1 and not dealing_factor(step, factor, scaling.slack).is_dealt for factor in cuts)


class _Raw:
    """Each distinct version of each weight's gradient that some rank would step with."""

    def __init__(self, step: Step) -> None:
        job, held = step.job, [update.raw for update in step.updates]
        self._job, scaling = job, scaling_of(step)
        # What a script does to single weights' gradients is a part of the gradient, and no matter of scale.
        self._scaling = None if scaling and scaling.is_by_weight else scaling
        self.by_hand = (self._scaling and self._scaling.common) or 1.0
        self.slack = max(1e-4, 2 * torch.finfo(step.precision).eps)
        names = dict.fromkeys(name for update in step.updates for name in update.before)
        self.names = [name for name in names if name not in job.loose]
        self._factors = {
            id(piece): self._scaling.factors[rank].get(name, 1.0) if self._scaling else 1.0
            for rank, own in enumerate(held)
            for name, piece in own.items()
        }
        self.versions: dict[tuple[str, int], list[Piece]] = {}
        for name in self.names:
            seen = set()
            for rank, update in enumerate(step.updates):
                is_missing = name in update.before and name not in update.raw and update.before[name].region.is_whole
                pieces = [] if is_missing else job.pieces(held, name, rank)
                if (digests := tuple(piece.digest for piece in pieces)) not in seen:
                    seen.add(digests)
                    self.versions[name, rank] = pieces

    def values(self, name: str, rank: int, like: torch.Tensor | None) -> torch.Tensor:
        """As the backward passes left it."""

        def get(piece: Piece) -> torch.Tensor:
            values, factor = self._job.store.get(piece), self._factors.get(id(piece), self.by_hand)
            return values if factor in (0, 1) else values / factor

        pieces = self.versions[name, rank]
        return self._job.whole(pieces, get) if pieces else torch.zeros(()).expand(() if like is None else like.shape)

    def factors(self, replay: Replay) -> dict[str, float]:
        """Of each weight's gradient over the unsplit one, from a sample."""
        factors: dict[str, float] = {}
        for name, standard in replay.gradients.items():
            if (name, 0) in self.versions and not standard.is_blind(replay.limit):
                factor = fitted_factor(sample_of(self.values(name, 0, standard.exact)), sample_of(standard.exact))
                factors |= {} if factor is None or not math.isfinite(factor) else {name: factor}
        return factors

    def factor(self, replay: Replay) -> float:
        """What most weights have, or the plain number that this is a rounding of."""
        fitted, step = statistics.median(self.factors(replay).values() or [1.0]), replay.step
        replicas = len(step.job.replicas)
        plain = [one * other for one in (1, replicas, 1 / replicas) for other in (1, 1 / step.accumulation)]
        return next((each for each in plain if abs(fitted / each - 1) <= self.slack), fitted if fitted > 0 else 1.0)

    def judged(self, replay: Replay, factor: float) -> Judged:
        standards, errors = {}, {}
        for name, rank in self.versions:
            known = replay.gradients.get(name)
            values = self.values(name, rank, known.exact if known else None)
            standards[name] = known or Standard(torch.zeros(values.shape), 0)
            errors[name, rank] = Distance.between(values, standards[name].exact, factor)
        if not all(math.isfinite(standard.noise.rms) for standard in standards.values()):
            raise UnjudgeableError("the unsplit model's gradients are not finite either")

        def ratios() -> dict[tuple[str, int], float]:
            return {at: error.over(standards[at[0]].noise.times(factor)) for at, error in errors.items()}

        replay.settle(lambda: max(ratios().values()))
        blind = [name for name, standard in standards.items() if standard.is_blind(replay.limit)]
        wrong = sorted(((ratio, at) for at, ratio in ratios().items() if ratio > replay.limit), reverse=True)
        if not wrong and (len(blind) * 2 > len(standards) or not any(each.size.rms for each in standards.values())):
            raise UnjudgeableError("the unsplit model's gradients are so small or noisy that zeros would pass")
        differences = [Difference(*at, f"is {figure(ratio)} times its noise off", ratio) for ratio, at in wrong]
        outcome = MISMATCH if wrong else PASS
        return Judged(outcome, "", max(ratios().values()), replay.limit, len(standards), differences, blind)

    def is_clamped(self, replay: Replay) -> bool:
        """Whether many elements have the very largest size."""
        own = [
            self.values(name, 0, each.exact) for name, each in replay.gradients.items() if (name, 0) in self.versions
        ]
        peak = max((Distance.between(values).peak for values in own), default=0)
        is_rounded = 0 < peak < math.inf and math.isclose(peak, float(f"{peak:.2g}"), rel_tol=1e-6)
        return is_rounded and sum(int((values.abs() == peak).sum()) for values in own) > 1

    def fitted_shares(self, replay: Replay) -> dict[Pass, float] | None:
        """The mix of the passes' own gradients that comes nearest to rank 0's, if it comes near."""
        rows, targets = [], []
        for name, standard in replay.gradients.items():
            if (name, 0) in self.versions and standard.size.rms and not standard.is_blind(replay.limit):
                target = sample_of(self.values(name, 0, standard.exact), FIT_SAMPLE).double()
                sums = [replay.sums[each].get(name, target * 0).double() for each in replay.step.passes]
                rows.append(torch.stack([target * 0, *sums], 1).diff(dim=1) / standard.size.rms)
                targets.append(target / standard.size.rms)
        if not rows or not (target := torch.cat(targets)).isfinite().all():
            return None
        mix = torch.linalg.lstsq(matrix := torch.cat(rows), target[:, None], driver="gelsd").solution[:, 0]
        if (matrix @ mix - target).norm() > 10 * self.slack * target.norm():
            return None
        mix = mix.where(mix.abs() > 10 * self.slack * mix.abs().max(), 0)
        return {each: float(own) * replay.shares[each] for each, own in zip(replay.step.passes, mix, strict=True)}


def _scaled(replay: Replay, judged: Judged, factor: float, raw: _Raw) -> Reduction:
    """The gradient points the right way, and is `factor` times the average."""
    step, average = replay.step, averaged(replay.step)
    if abs(factor - 1) <= 1e-6:
        return Reduction(judged, average)
    shares, dealt = averaged(step, factor), dealing_factor(step, factor, raw.slack)
    scale = plain = None
    with contextlib.suppress(UnjudgeableError):
        scale, plain = (scale_of(step, addends_of(step, each, replay.terms, raw.slack)) for each in (shares, average))
    if scale and scale.is_right:
        return Reduction(judged, shares, raw.slack)
    if factor < 1 and not dealt.is_dealt and threshold_reached(step):
        return Reduction(judged, averaged(step, factor / raw.by_hand if raw.by_hand != 1 else 1))
    words = f"the gradient is {figure(factor)} times the average of what the replicas sent back"
    if scale and plain and dealt.is_dealt and (plain.is_right or scale.is_dealt):
        cure = "it is summed, and never divided; average it" if factor > 1 else "it is divided twice; divide it once"
        judged.outcome, judged.message = MISMATCH, f"{words}: {cure}"
        judged.differences = [Difference("scale", 0, words)]
        return Reduction(judged, average)
    return Reduction(Judged(SKIP, f"{words}, which may be meant"), shares, raw.slack)


def _disagreements(step: Step) -> list[tuple[str, int, int]]:
    """Beyond rounding, which ranks that work together may do differently."""
    job, held = step.job, [update.raw for update in step.updates]

    def is_far(name: str, *ranks: int) -> bool:
        one, other = (job.complete(held, name, rank) for rank in ranks)
        assert one and other
        noise = Distance.between(one.sample).times(100 * torch.finfo(step.precision).eps)
        return (
            not job.records[ranks[0]].together >= {*ranks} or Distance.between(one.sample, other.sample).over(noise) > 1
        )

    return [each for each in job.disagreements(held) if each[0] not in job.loose and is_far(*each)]


def _unreduced(step: Step, differing: list[tuple[str, int, int]]) -> str:
    remarks, (_, one, other) = step.job.remarks, differing[0]
    names = [name for name, *_ in differing]
    if BYPASSED in remarks:
        cause = "the script calls the module within DDP, so nothing is reduced; call the wrapper"
    elif UNSYNCED in remarks:
        cause = "the last backward pass of a step runs under no_sync(); leave that one out of it"
    elif len(names) * 2 > len(step.updates[0].raw) and "DDP" in step.job.wrappers:
        cause = "DDP reduces once for each call of the model; add the losses up, and call backward once"
    elif len(names) * 2 > len(step.updates[0].raw):
        cause = "nothing averages them over the replicas; wrap the model in DDP, or all-reduce them before the step"
    else:
        cause = "they are left out of the reduction; wrap or all-reduce these weights too"
    return f"ranks {one} and {other} step with different gradients of {some_of(names)}: {cause}"


def _cause(step: Step, raw: _Raw, replay: Replay, judged: Judged, fitted: dict[Pass, float] | None) -> str:
    if differing := _disagreements(step):
        return _unreduced(step, differing)
    update, worst = step.updates[0], judged.differences[0]
    if erased := [number for number in step.numbers(0) if number in update.erased]:
        return (
            f"zero_grad erases {len(erased)} of the step's {step.accumulation} backward passes; "
            "call it once for each step, and not for each micro-batch"
        )
    if fitted:
        replicas = len(step.job.replicas)
        counts = [
            f"rank {each.rank}'s micro-batch {each.place + 1} counts {figure(share * replicas)} times"
            for each, share in fitted.items()
            if abs(share * replicas - 1) > 10 * raw.slack
        ]
        if counts:
            return (
                f"in the gradient, {some_of(counts)}; each must count once, so look at how they are added and reduced"
            )
    if step.number > 1 and not update.was_zeroed and not _is_under_deepspeed(step):
        return "the gradient still holds the last step's: nothing called zero_grad since; call it after each step"
    names, factors = list(dict.fromkeys(each.value for each in judged.differences)), raw.factors(replay)
    message = f"the gradient of {some_of(names)} is not the unsplit model's"
    standard = replay.gradients.get(worst.value)
    if standard and worst.value in factors:
        factor = factors[worst.value]
        if not factor or standard.ratio(raw.values(worst.value, worst.rank, standard.exact), factor) <= replay.limit:
            return f"{message}: that of {worst.value} is {figure(factor)} times as large; look at how it is reduced"
    if COMM_HOOK in step.job.remarks:
        return f"{message}; look at DDP's communication hook"
    if any(call.has_drawn for each in step.passes for call in step.calls(each).values()):
        return f"{message}; if the model recomputes, it must draw the same dropout masks (preserve_rng_state=True)"
    return f"{message}; look at whatever hooks, casts or changes gradients before the step"
