"""Tells a loss's coefficients from its division by the replicas and the accumulation steps, where that can be done."""

import math
from collections import Counter
from dataclasses import replace
from itertools import combinations

from .job import Step
from .pieces import UnjudgeableError
from .terms import Term
from .verdicts import figure
from .weighing import Addend, Scale, dealing_factor

# Any more, and some of them would multiply to anything.
_MOST_FACTORS = 6


def require_known_coefficients(step: Step, addends: list[Addend], scale: Scale) -> None:
    if not (scale.is_right or (addends[1:] and all(_has_its_coefficient(step, addend) for addend in addends))):
        size = (
            f"the loss is {figure(scale.figure)} times their mean"
            if len(addends) == 1
            else "no term is their plain mean"
        )
        raise UnjudgeableError(f"the labels weigh the same, and {size}, which may be meant")
    if not scale.fitting:
        return
    main = min(scale.fitting, key=lambda addend: len(_constants(addend)))
    if _may_be_halved(step, main):
        raise UnjudgeableError(
            "the loss is multiplied by 0.5, which is either its coefficient or the division by 2 micro-batches or "
            "replicas, and it has one device's size only in the second case; write a division as `/ n`"
        )
    for addend in addends:
        if not any(addend is each for each in scale.fitting) and not _is_scaled_along(addend, main):
            _require_its_coefficient(step, addend, main)


def _may_be_halved(step: Step, main: Addend) -> bool:
    """Half a squared error, left undivided by two micro-batches, is the same computation as a right mean."""
    is_halved = all(0.5 in term.times for term in main.terms.values())
    return is_halved and dealing_factor(step, 0.5, main.tolerance).is_dealt


def _is_scaled_along(addend: Addend, main: Addend) -> bool:
    """As in `(main + 0.5 * other) / steps`: whatever scales the main term rightly scales the other too."""
    for each, term in addend.terms.items():
        other = main.terms.get(each)
        term = term if other is None or other.is_sum else _as_a_mean(term)
        if other is None or term.is_sum != other.is_sum or (term.is_sum and not term.calls):
            return False
        if Counter(other.factors) - Counter(term.factors) or abs(_unseen(term) / _unseen(other) - 1) > main.tolerance:
            return False
    return True


def _as_a_mean(term: Term) -> Term:
    """A sum that is divided by its own rows, as with `reduction="batchmean"`."""
    if not (term.is_sum and term.rows in term.over):
        return term
    over = list(term.over)
    over.remove(term.rows)
    return replace(term, is_sum=False, over=tuple(over), total=term.total / term.count * term.rows)


def _unseen(term: Term) -> float:
    """What scales it beside its factors, such as a tensor of weights or a hook."""
    return term.total / (term.count if term.is_sum else 1) / math.prod(term.factors)


def _constants(addend: Addend) -> list[float]:
    """The factors that it has in every pass."""
    first, *others = (Counter(term.factors) for term in addend.terms.values())
    for other in others:
        first &= other
    return list(first.elements())


def _over_coefficients(step: Step, addend: Addend, factors: list[float]) -> list[tuple[float, float]]:
    """Its size over each product of these factors, and that product. What the dealing explains is no coefficient."""
    own = [each for each in factors if not dealing_factor(step, each, addend.tolerance).is_dealt][-_MOST_FACTORS:]
    coefficients = [math.prod(some) for count in range(len(own), 0, -1) for some in combinations(own, count)]
    return [(size / coefficient, coefficient) for size in addend.scales() for coefficient in coefficients]


def _multipliers(addend: Addend) -> list[float]:
    return [each for each in _constants(addend) if all(each in term.times for term in addend.terms.values())]


def _has_its_coefficient(step: Step, addend: Addend) -> bool:
    return any(
        abs(ratio - 1) <= addend.tolerance for ratio, _ in _over_coefficients(step, addend, _multipliers(addend))
    )


def _require_its_coefficient(step: Step, addend: Addend, main: Addend) -> None:
    slack = addend.tolerance
    if any(abs(ratio - 1) <= slack for ratio, _ in _over_coefficients(step, addend, _constants(addend))):
        return
    cause = "is not seen to be scaled as the main one is"
    for factor in Counter(_constants(main)) - Counter(_constants(addend)):
        if dealing_factor(step, factor, slack).is_dealt:
            cause = f"is not {'multiplied' if factor > 1 else 'divided'} by {max(factor, 1 / factor):g} as that one is"
    for ratio, coefficient in _over_coefficients(step, addend, _multipliers(addend)):
        if dealing_factor(step, ratio, slack).is_dealt:
            cause = f"is {figure(ratio)} times its coefficient of {coefficient:.3g}"
            break
    raise UnjudgeableError(
        f"the main term of the loss is right, but a further one ({addend.kind}) {cause}; unless its coefficient allows "
        "for the accumulation steps and the replicas, scale the two alike"
    )
