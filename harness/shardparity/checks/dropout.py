"""The split model has the unsplit model's dropout. No two splits draw alike, so it is judged by its properties."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import batch_norms, with_own_dropout
from shardparity.compare.observation import Fault, Observation
from shardparity.config.call_kinds import keyed
from shardparity.inputs.calls import Call
from shardparity.parallelizers.training.results import Losses
from shardparity.subjects import masks
from shardparity.subjects.choices import Choice
from shardparity.subjects.draws import KeepingAll, Mask, Pass, Repeating, Watching
from shardparity.subjects.subject import Subject
from shardparity.subjects.training_run import TrainingRun
from shardparity.tensors.contents import sum_of_squares
from shardparity.tensors.host import to_host
from shardparity.tensors.weights import local

# By how much of itself the loss is to move, in the steps along its gradient.
_STEPS = (1e-3, 4e-3)
_LEAST_TOLERANCE = 2e-3
_FURTHER_SEEDS = (3, 4)
_UNSPLIT_MASKS = Choice[list[list[Mask]]]("each replica's masks")
_UNSPLIT_FAULTS = Choice[set[str]]("the faults of the unsplit model")
_UNSPLIT_GAP = Choice[float]("the gap in its slope")


def observe(subject: Subject) -> Observation:
    model, seen = with_own_dropout(subject.model), Observation()
    second = None if subject.calls.skips("mode-switch") else copy_of(model).eval()
    keeps_statistics, run = bool(batch_norms(model)), TrainingRun.for_gradients(subject, model)
    kept = subject.usual_call("dropout that keeps everything")
    losses = subject.calls.make(seen, kept, partial(_keeping_all, subject, run, seen))
    seen.main = keyed("loss", kept.words)
    # Each replica has batch statistics of its own by now.
    if subject.ranks.replicas == 1 or not keeps_statistics:
        call = subject.usual_call("eval mode after training")
        subject.calls.make(seen, call, partial(_evaluating, subject, run, seen))
    # Only the calls above have noise to measure.
    if not subject.measures_noise:
        if _draws_unseen(subject, run, losses):
            unseen = "draws random numbers where they cannot be watched"
            subject.unavailable_if_unsplit(f"the unsplit model {unseen}")
            return Observation(absent=True, inconclusive_reason=f"the twin {unseen}")
        subject.calls.make(seen, subject.usual_call("dropout"), partial(_drawing, subject, run, seen))
    else:
        subject.calls.keep(seen)
    del run
    if second is not None:
        call = subject.usual_call("split in eval mode, then trained", "mode-switch")
        subject.calls.make(seen, call, lambda call: _keeping_all(subject, _switched(subject, second), seen, call))
    return seen


def _switched(subject: Subject, model: nn.Module) -> TrainingRun:
    run = TrainingRun.for_gradients(subject, model)
    run.twin.train()
    return run


@contextlib.contextmanager
def _in_the_open(subject: Subject, mode: Any, seed: int = 0) -> Iterator[None]:
    """Fused attention and compiled code draw where no mode can see."""
    with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH), subject.within(mode, seed):
        yield


def _pass(subject: Subject, run: TrainingRun, mode: Any, seed: int = 0) -> Losses:
    run.clear_gradients()
    with _in_the_open(subject, mode, seed):
        return run.backward(subject.microbatches(0, 1))


def _keeping_all(subject: Subject, run: TrainingRun, seen: Observation, call: Call) -> Losses:
    """Each dropout still scales what it keeps, so one that is lost, doubled or of another rate changes the numbers."""
    mode = KeepingAll()
    losses = _pass(subject, run, mode)
    if not mode.count:
        subject.unavailable_if_unsplit("the unsplit model has no dropout, and draws nothing else in training")
    run.record_losses(seen, "loss", [losses], call=call.words)
    run.record(seen, "gradient", run.gradients(), is_later=False, call=call.words)
    return losses


def _draws_unseen(subject: Subject, run: TrainingRun, kept: Losses) -> bool:
    again = _pass(subject, run, KeepingAll(), seed=1)
    return subject.ranks.any(not math.isclose(again.mean, kept.mean, rel_tol=torch.finfo(subject.dtype).eps * 10))


def _drawing(subject: Subject, run: TrainingRun, seen: Observation, call: Call) -> None:
    before, mode = Watching(), Watching()
    _pass(subject, run, before, seed=1)
    losses = _pass(subject, run, mode, seed=2)
    own = mode.seen
    # The reference's pass has every replica's rows, one replica after another.
    count = len(own.masks) // subject.ranks.replicas
    by_replica = [own.masks[at * count : (at + 1) * count] for at in range(subject.ranks.replicas)]
    unsplit = subject.calls.choices.settle(_UNSPLIT_MASKS, by_replica)[subject.ranks.replica]
    ranks = subject.ranks.from_same_stage(own.masks)
    means = subject.ranks.from_same_stage(losses.mean)
    is_apart = not all(math.isclose(each, means[0], rel_tol=torch.finfo(subject.dtype).eps * 100) for each in means)
    faults = {
        "the share that dropout drops": masks.wrong_share(own.masks, unsplit),
        "masks that differ between ranks": masks.drawn_apart(ranks, unsplit)
        or ("ranks that work on the same rows come to different losses" if is_apart else None),
        "masks that are shared": masks.shared(ranks, unsplit),
        "masks that are kept between passes": masks.repeated(before.seen.masks, own.masks),
        "masks of the backward pass": masks.redrawn(own.masks, own.redrawn),
        "the gradient against the loss": _lasting_slope_fault(subject, run, own, losses.mean),
    }
    excused = subject.calls.choices.settle(_UNSPLIT_FAULTS, {name for name, fault in faults.items() if fault})
    for name, fault in faults.items():
        seen.values[keyed(name, call.words)] = Fault(fault) if fault and name not in excused else None
        if fault:
            subject.note_if_unsplit(f"not judged, since the unsplit model has it too: {fault}")


def _lasting_slope_fault(subject: Subject, run: TrainingRun, drawn: Pass, loss: float) -> str | None:
    """Where a model detaches a value, as for boxes that it refines, some masks leave a gap that others do not."""
    fault = _slope_fault(subject, run, drawn, loss, seed=2)
    for seed in _FURTHER_SEEDS:
        if not subject.ranks.any(fault is not None):
            break
        loss = _pass(subject, run, mode := Watching(), seed).mean
        fault = _slope_fault(subject, run, mode.seen, loss, seed) and fault
    return fault


def _slope_fault(subject: Subject, run: TrainingRun, drawn: Pass, loss: float, seed: int) -> str | None:
    """With the same draws, a small step along the gradient must move the loss as far as the gradient says."""
    if subject.dtype != torch.float32:
        return None
    weights = [weight for weight in run.weights.held.values() if weight.grad is not None]
    squares = run.gradients(lambda _, whole: float(sum_of_squares(whole)))
    own = {name: each for name, each in squares.items() if each is not None}
    square = sum({name: size for rank in run.weights.from_every_rank(own) for name, size in rank.items()}.values())
    if not 0 < square < math.inf:
        return None
    starts = [to_host(local(weight)).to(weight.device) for weight in weights]
    slopes = [local(weight.grad).clone() for weight in weights]

    def move(distance: float) -> None:
        run.weights.reshard()
        with torch.no_grad():
            for weight, start, slope in zip(weights, starts, slopes, strict=True):
                torch.add(start, slope, alpha=distance, out=local(weight))

    def loss_at(distance: float) -> float:
        move(distance)
        return _pass(subject, run, Repeating(drawn.draws), seed).mean

    ratios: list[float] = []
    for distance in (step * abs(loss) / square for step in _STEPS):
        ratios.append((loss_at(distance) - loss_at(-distance)) / (2 * distance * square))
        if not subject.ranks.any(abs(ratios[-1] - 1) > _LEAST_TOLERANCE / 10):
            break
    move(0)
    gap = min(abs(ratio - 1) for ratio in ratios)
    # A bend or a jump in the loss shows as a difference between the steps, or in the unsplit model too.
    unsplit_gap = subject.calls.choices.settle(_UNSPLIT_GAP, gap)
    if gap <= max(_LEAST_TOLERANCE, 10 * unsplit_gap, 3 * (max(ratios) - min(ratios))):
        return None
    return f"a step along the gradient moves the loss {ratios[0]:.4f} times as far as the gradient says"


def _evaluating(subject: Subject, run: TrainingRun, seen: Observation, call: Call) -> None:
    with _in_the_open(subject, KeepingAll()):
        losses = run.evaluate(1)
    run.record_losses(seen, "evaluation loss", [losses], is_later=True, call=call.words)
