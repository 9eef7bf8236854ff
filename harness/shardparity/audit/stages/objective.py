"""A label's weight in the step's loss does not depend on how rows were dealt to ranks and micro-batches."""

from collections.abc import Mapping

from ..coefficients import require_known_coefficients
from ..job import Pass, Step
from ..pieces import UnjudgeableError
from ..replay import Replay
from ..verdicts import NOTHING, PASS, Judged, figure, mismatch
from ..weighing import Addend, Scale, addends_of, dealing_factor, scale_of

_DIVIDE = "divide each sum by the labels (or class weights) of all replicas and micro-batches"


def judge(step: Step, shares: Mapping[Pass, float], slack: float, replay: Replay | None) -> Judged:
    step.job.require_known_layout()
    if len(step.passes) <= 1 and sum(len(step.calls(each)) for each in step.passes) <= 1:
        return Judged(NOTHING, "each step is one batch on one replica, so nothing is dealt")
    if changed := [call for each in step.passes for call in step.calls(each).values() if call.has_changed_weights]:
        raise UnjudgeableError(changed[0].gap)
    addends = addends_of(step, shares, replay.terms if replay else {}, slack)
    if fault := _lost_in_a_gather(step, addends):
        return fault
    _require_independent_samples(step)
    scale = scale_of(step, addends)
    shown = next((addend for addend in addends if _unequal(step, addend)), addends[0])
    unequal = _unequal(step, shown)

    if scale.is_dealt:
        judged = mismatch(
            "scale", 0, _too_large_or_small(step, scale) + (f". Also, {unequal.message}" if unequal else "")
        )
    elif unequal:
        judged = unequal
    elif fault := _short_step(step, scale) or (_uncounted(step, shares, replay) if replay and addends[1:] else None):
        judged = fault
    else:
        _require_all_judged(addends)
        require_known_coefficients(step, addends, scale)
        judged = Judged(PASS, values=round(sum(term.count for addend in addends for term in addend.terms.values())))
        if len({term.count for term in addends[0].terms.values()}) == 1 and not _has_a_label_a_row(addends[0]):
            judged.notes.append("every batch had as many labels, so a mean of means would not have shown")
    judged.label_weights = _picture(step, shown, scale)
    return judged


def _lost_in_a_gather(step: Step, addends: list[Addend]) -> Judged | None:
    """Every replica computes the loss of all rows, and only its own rows carry a gradient. These must then add up."""
    replicas = len(step.job.replicas)
    if replicas == 1 or not addends or not all(step.backward(each).drops_gathered for each in step.passes):
        return None
    for addend in addends:
        for each, term in addend.terms.items():
            calls = step.calls(each).values()
            rows = max((sum(own.rows for own in calls if own.module == call.module) for call in calls), default=0)
            if term.mean_over != replicas * rows:
                return None
    if abs(sum(addend.total for addend in addends) - 1) > addends[0].tolerance:
        raise UnjudgeableError("the loss is over rows that are gathered from all ranks")
    message = (
        f"the gradient is {figure(1 / replicas)} times one device's: the loss is over rows that are gathered from all "
        f"ranks, and no gradient goes back to them; multiply the loss by {replicas}, or gather with gradients"
    )
    return mismatch("scale", 0, message)


def _require_independent_samples(step: Step) -> None:
    passes = [step.backward(each) for each in step.passes]
    are_diagonal = all(any(term.is_diagonal for term in each.terms) for each in passes)
    if are_diagonal or any(each.compares_samples for each in passes):
        raise UnjudgeableError("the loss compares samples with each other, so no sample has a weight of its own")
    if len({tuple(other.updates[0].passes) for other in step.job.steps if other.number == step.number}) > 1:
        raise UnjudgeableError("several optimizers take turns, so a step's backward passes may be of different losses")


def _has_a_label_a_row(addend: Addend) -> bool:
    return all(term.count == term.rows for term in addend.terms.values())


def _unequal(step: Step, addend: Addend) -> Judged | None:
    if addend.is_by_label and addend.are_equal(addend.weights()):
        return None
    if addend.is_by_row and addend.are_equal(addend.weights(by_row=True)):
        return None
    if not (addend.is_by_label or addend.is_by_row):
        return None
    weights, unit = (addend.weights(), "label") if addend.is_by_label else (addend.weights(by_row=True), "sample")
    heavy, light = max(weights, key=weights.__getitem__), min(weights, key=weights.__getitem__)
    totals = {each: term.total for each, term in addend.terms.items()}
    by_replica = {
        each: sum(total for other, total in totals.items() if other.replica == each.replica) for each in totals
    }
    if addend.are_equal(totals):
        cause = f"the loss is a mean of means; {_DIVIDE}"
    elif addend.are_equal(by_replica):
        cause = f"each replica takes the mean of its own; {_DIVIDE}"
    else:
        cause = f"the batches are scaled unequally; {_DIVIDE}"
    figures = f"{_place(step, heavy)} weighs {figure(weights[heavy] / weights[light])} times one {_place(step, light)}"
    return mismatch("label weights", heavy.rank, f"each {unit} {figures}: {cause}")


def _place(step: Step, each: Pass) -> str:
    words = [f"in micro-batch {each.place + 1}"] * (step.accumulation > 1)
    return " ".join(words + [f"on rank {each.rank}"] * (len(step.job.replicas) > 1))


def _too_large_or_small(step: Step, scale: Scale) -> str:
    replicas, passes = len(step.job.replicas), step.accumulation
    causes = []
    if scale.passes:
        causes.append(
            f"{'not divided' if scale.passes > 0 else 'divided once too often'} by the {passes} accumulation steps"
        )
    if scale.ranks:
        causes.append(f"{'multiplied' if scale.ranks > 0 else 'divided'} by the {replicas} replicas")
    is_either = replicas == passes and len(causes) == 1
    if is_either:
        verbs = ("not divided", "multiplied") if scale.figure > 1 else ("divided twice", "divided")
        causes = [f"{verbs[0]} by the {passes} accumulation steps, or {verbs[1]} by the {replicas} replicas"]
    return (
        f"the step's loss is {figure(scale.figure)} times one device's: it is {', and '.join(causes)}; "
        "micro-batches add up and replicas are averaged, so scale it to give the loss of the whole batch"
    )


def _short_step(step: Step, scale: Scale) -> Judged | None:
    usual = max(other.accumulation for other in step.job.steps)
    if scale.is_right or step.accumulation == usual or abs(scale.figure * usual / step.accumulation - 1) > 1e-2:
        return None
    message = (
        f"the step's loss is {figure(scale.figure)} times one device's: it has {step.accumulation} micro-batches and "
        f"is divided by {usual}; divide by those that it really has"
    )
    return mismatch("scale", 0, message)


def _uncounted(step: Step, shares: Mapping[Pass, float], replay: Replay) -> Judged | None:
    """A part of a transformers model's loss that ignores the step's count is a mean, and must weigh 1 in all."""
    total = 0.0
    for each in step.passes:
        backward = step.backward(each)
        for sent in backward.cotangents.values():
            scalars = [piece.sample for piece in sent.values() if not piece.region.shape]
            total += float(scalars[0]) * shares[each] / backward.scale if scalars else 0
    first = step.passes[0]
    if not dealing_factor(step, total, 1e-2).is_dealt:
        return None
    if not any(abs(replay.loss_without_the_count(first, number)) > 1e-12 for number in step.calls(first)):
        return None
    message = (
        f"a part of the model's loss, such as a router's auxiliary loss, weighs {figure(total)} times what it does on "
        f"one device: it is not divided by num_items_in_batch; divide its coefficient by {figure(total)}"
    )
    return mismatch("auxiliary loss", 0, message)


def _require_all_judged(addends: list[Addend]) -> None:
    for addend in addends:
        if addend.is_by_label and not addend.are_equal(addend.weights()):
            raise UnjudgeableError("each sample weighs the same, but not each label, and either may be meant")
        if not (addend.is_by_label or addend.is_by_row):
            raise UnjudgeableError(f"a term of the loss ({addend.kind}) is no plain sum or mean over labels or samples")


def _picture(step: Step, addend: Addend, scale: Scale) -> list[list[float]]:
    if not addend.is_by_label:
        return []
    count, weights = sum(term.count for term in addend.terms.values()), addend.weights()
    factor = scale.figure * count / addend.total
    replicas = range(len(step.job.replicas))
    return [[weights.get(each, 0) * factor for each in step.passes if each.replica == own] for own in replicas]
