"""Tells a loss's coefficients from its division by the replicas and the accumulation steps, where that can be done."""

import math
from collections import Counter
from itertools import combinations

from .job import Step
from .pieces import UnjudgeableError
from .terms import Term
from .verdicts import figure
from .weighing import Addend, Scale, dealing_factor

# Any more, and some of them would multiply to anything.
_MOST_FACTORS = 6


def require_known_coefficients(step: Step, addends: list[Addend], scale: Scale) -> None:
    """For a loss whose main term has one device's size."""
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
            _require_its_coefficient(step, addend)


def _may_be_halved(step: Step, main: Addend) -> bool:
    """Half a squared error, left undivided by two micro-batches, is the same computation as a right mean."""
    is_halved = all(0.5 in term.times for term in main.terms.values())
    return is_halved and dealing_factor(step, 0.5, main.tolerance).is_dealt


def _is_scaled_along(addend: Addend, main: Addend) -> bool:
    """As in `(main + 0.5 * other) / steps`: whatever scales the main term rightly scales the other too."""
    for each, term in addend.terms.items():
        other = main.terms.get(each)
        if other is None or term.is_sum != other.is_sum or (term.is_sum and not term.calls):
            return False
        if Counter(other.factors) - Counter(term.factors) or abs(_unseen(term) / _unseen(other) - 1) > main.tolerance:
            return False
    return True


def _unseen(term: Term) -> float:
    """What scales it beside its factors, such as a tensor of weights or a hook."""
    return term.total / (term.count if term.is_sum else 1) / math.prod(term.factors)


def _constants(addend: Addend) -> list[float]:
    """The factors that it has in every pass."""
    first, *others = (Counter(term.factors) for term in addend.terms.values())
    for other in others:
        first &= other
    return list(first.elements())


def _require_its_coefficient(step: Step, addend: Addend) -> None:
    slack = addend.tolerance
    own = [each for each in _constants(addend) if not dealing_factor(step, each, slack).is_dealt][-_MOST_FACTORS:]
    coefficients = [math.prod(some) for count in range(len(own), 0, -1) for some in combinations(own, count)]
    pairs = [(size / coefficient, coefficient) for size in addend.scales() for coefficient in coefficients]
    if any(abs(ratio - 1) <= slack for ratio, _ in pairs):
        return
    words = f"the main term of the loss is right, but a further one ({addend.kind})"
    for ratio, coefficient in pairs:
        if dealing_factor(step, ratio, slack).is_dealt:
            raise UnjudgeableError(
                f"{words} is {figure(ratio)} times its coefficient of {coefficient:.3g}; unless that coefficient "
                "allows for the accumulation steps and the replicas, scale this term as the main one is"
            )
    raise UnjudgeableError(f"{words} weighs {figure(addend.scales()[0])}, and is not scaled as the main one is")
