"""What each label weighs in a step, given each backward pass's share of the gradient."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from .job import Pass, Step
from .pieces import UnjudgeableError
from .terms import Term, tolerance

ReplayedTerms = Mapping[tuple[Pass, int], list[Term]]
_SQUARES = ("MseLoss", "Pow")


@dataclass
class Addend:
    """One term of the loss, over all of a step's passes. Totals include the pass's share."""

    terms: dict[Pass, Term]
    tolerance: float

    @property
    def kind(self) -> str:
        return next(iter(self.terms.values())).kind

    @property
    def total(self) -> float:
        return sum(term.total for term in self.terms.values())

    @property
    def is_by_label(self) -> bool:
        return all(term.is_even and not term.is_opaque for term in self.terms.values())

    @property
    def is_by_row(self) -> bool:
        return all(term.has_even_rows and term.mean_over is None for term in self.terms.values())

    def weights(self, by_row: bool = False) -> dict[Pass, float]:
        return {each: term.total / (term.rows if by_row else term.count) for each, term in self.terms.items()}

    def are_equal(self, numbers: Mapping[Pass, float]) -> bool:
        return max(numbers.values()) <= min(numbers.values()) * (1 + self.tolerance)

    def scales(self) -> list[float]:
        """Its size against one device's, under each thing that a script may have meant to divide by."""
        terms = list(self.terms.values())
        if not self.is_by_label:
            return [self.total]
        if all(term.is_sum and not term.calls for term in terms):
            # A penalty on the weights is the same in every pass, and one device adds it once.
            return [self.total / terms[0].count]
        if all(term.mean_over is not None for term in terms):
            return [sum(term.total / term.count * (term.mean_over or 0) for term in terms)]
        count, rows = sum(term.count for term in terms), sum(term.rows for term in terms)
        # A count of tokens often includes each row's first, which has no label.
        divisors = [count, sum(term.elements for term in terms), rows, *[count + rows] * (count >= 4 * rows)]
        return [self.total / count * each for each in [*divisors, *[1] * all(term.is_sum for term in terms)]]


@dataclass
class Scale:
    """Of the whole loss, against one device's."""

    figure: float
    is_right: bool = False
    ranks: int = 0
    passes: int = 0
    """With `ranks`, the powers of the replicas and of the accumulation that make the figure, if any do."""
    fitting: list[Addend] = field(default_factory=list)
    """The terms that have one device's size by themselves."""

    @property
    def is_dealt(self) -> bool:
        return bool(self.ranks or self.passes)


def addends_of(step: Step, shares: Mapping[Pass, float], replayed: ReplayedTerms, slack: float = 0) -> list[Addend]:
    """Largest first."""
    found: dict[tuple[str, frozenset[str], int], dict[Pass, Term]] = defaultdict(dict)
    counts: dict[tuple[str, frozenset[str]], set[int]] = defaultdict(set)
    for each in step.passes:
        seen: Counter[tuple[str, frozenset[str]]] = Counter()
        calls, factor = step.job.records[each.rank].calls, shares[each] / step.backward(each).scale
        for term in _merged(_terms_of(step, each, replayed)):
            role = term.kind, frozenset(calls[number].module for number in term.calls)
            found[role[0], role[1], seen[role]][each] = replace(term, total=term.total * factor)
            seen[role] += 1
        for role, count in seen.items():
            counts[role].add(count)
    if any(len(each) > 1 for each in counts.values()):
        raise UnjudgeableError("the loss has other terms in one backward pass than in the next")
    addends = [Addend(terms, max(slack, *(tolerance(term.eps) for term in terms.values()))) for terms in found.values()]
    return sorted(_mixed(addends), key=lambda addend: -addend.total)


def _mixed(addends: list[Addend]) -> list[Addend]:
    """As in mixup, terms over the same rows may share one weight out between them, and anew in each pass."""
    for one, other in combinations(addends, 2):
        are_alike = one.kind == other.kind and one.terms.keys() == other.terms.keys() and one.is_by_label
        if are_alike and other.is_by_label and not one.are_equal(one.weights()):
            terms = {
                each: replace(term, total=term.total + other.terms[each].total) for each, term in one.terms.items()
            }
            if (both := Addend(terms, one.tolerance)).are_equal(both.weights()):
                return [both, *(each for each in addends if each is not one and each is not other)]
    return addends


def _terms_of(step: Step, each: Pass, replayed: ReplayedTerms) -> list[Term]:
    """Compiled or recomputed code hides a call's terms, and the replay shows them."""
    terms = step.backward(each).terms
    hidden = {call: term for term in terms if term.is_inside and term.is_opaque for call in term.calls}
    hidden = {call: term for call, term in hidden.items() if replayed.get((each, call))}
    terms = [term for term in terms if not (term.is_inside and term.calls & hidden.keys())]
    terms += [
        replace(term, times=outer.times + term.times, over=outer.over + term.over)
        for call, outer in sorted(hidden.items())
        for term in replayed[each, call]
    ]
    return [term for term in terms if term.count and term.total > 0]


def _merged(terms: list[Term]) -> list[Term]:
    """Chunks of one sum are one term, and so are the equal losses of several calls in one backward pass."""
    merged: list[Term] = []
    for term in terms:
        for index, other in enumerate(merged):
            is_apart = bool(term.calls and other.calls) and not term.calls & other.calls
            if term.kind != other.kind or not (is_apart or (term.is_sum and other.is_sum and not term.is_opaque)):
                continue
            if abs(term.total / term.count / (other.total / other.count) - 1) <= tolerance(term.eps):
                merged[index] = _joined(other, term, is_apart)
                break
            if is_apart:
                raise UnjudgeableError(
                    "one backward pass adds the losses of several calls under unequal weights, "
                    "and they may be tasks or micro-batches"
                )
        else:
            merged.append(term)
    return merged


def _joined(one: Term, other: Term, is_apart: bool) -> Term:
    return replace(
        one,
        calls=one.calls | other.calls,
        rows=one.rows + other.rows * is_apart,
        total=one.total + other.total,
        count=one.count + other.count,
        elements=one.elements + other.elements,
        mean_over=one.mean_over and other.mean_over and one.mean_over + other.mean_over,
        is_even=one.is_even and other.is_even,
        has_even_rows=is_apart and one.has_even_rows and other.has_even_rows,
    )


def dealing_factor(step: Step, figure: float, slack: float) -> Scale:
    replicas, passes = len(step.job.replicas), step.accumulation
    for ranks, own in ((0, 1), (1, 0), (1, 1), (0, -1), (-1, 0), (-1, -1), (2, 0), (-2, 0), (2, 1), (1, -1), (-1, 1)):
        factor = float(replicas**ranks * passes**own)
        if (
            factor != 1
            and abs(figure / factor - 1) <= slack
            and (not ranks or replicas > 1)
            and (not own or passes > 1)
        ):
            return Scale(figure, ranks=ranks, passes=own)
    return Scale(figure)


def scale_of(step: Step, addends: list[Addend]) -> Scale:
    """A coefficient of the script's own looks like a fault, so only a factor that the dealing explains is one."""
    if not addends:
        raise UnjudgeableError("the script sends gradients back that come from no scalar loss")
    slack = max(addend.tolerance for addend in addends)

    def is_one(figure: float) -> bool:
        return abs(figure - 1) <= slack

    totals = [addend.scales()[0] for addend in addends]
    ones = [addend for addend in addends if any(map(is_one, addend.scales()))]
    if not ones and is_one(sum(totals)):
        return Scale(1.0, is_right=True)
    if ones:
        return Scale(1.0, is_right=True, fitting=ones)
    # Among several terms, one that is multiplied by something may owe its size to that.
    is_bare = len(addends) == 1 or not any(term.times for term in addends[0].terms.values())
    figures = [*(addends[0].scales() if is_bare else []), sum(totals)]
    dealt = [scale for figure in figures if (scale := dealing_factor(step, figure, slack)).is_dealt]
    is_half_a_square = addends[0].kind in _SQUARES and dealt and abs(dealt[0].figure - 0.5) <= slack
    return dealt[0] if dealt and not is_half_a_square else Scale(totals[0])


def is_one_devices(step: Step, addends: list[Addend]) -> bool:
    """Whether the labels are known to weigh what one device gives them."""
    are_equal = all(addend.is_by_label and addend.are_equal(addend.weights()) for addend in addends)
    return bool(addends) and are_equal and scale_of(step, addends).is_right
