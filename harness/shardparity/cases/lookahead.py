"""Which later cases the idle workers can begin on."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from shardparity.cases.case import Case

REFERENCES = 3
"""Reference processes, which take the models in turn. With fewer, the ranks would often wait for a slow reference."""
DEPTH = 3
"""The cases that a reference process takes ahead of time."""
RANKS_DONE = "done"
"""The file in a case's folder by which its reference process learns that the verdict is wanted."""


class Lookahead:
    def __init__(self, cases: Sequence[Case] = ()) -> None:
        """Tiny models alone, since two real ones may not fit in memory."""
        self._turns: dict[str, int] = {}
        self._later_cases: dict[str, list[Case]] = {}
        self._later_models: dict[str, list[list[Case]]] = {}
        self._models: dict[str, Case] = {}
        by_model = [list(alike) for _, alike in groupby(cases, lambda case: case.spec)]
        distinct = [[next(alike) for _, alike in groupby(own, lambda case: case.reference_key)] for own in by_model]
        for at, own in enumerate(by_model):
            if own[0].spec.is_tiny:
                self._turns |= {case.id: at % REFERENCES for case in own}
                self._later_cases |= {each.id: distinct[at][n + 1 :][:DEPTH] for n, each in enumerate(distinct[at])}
                later = distinct[at + 1 : at + REFERENCES]
                self._later_models[own[0].id] = [each[:DEPTH] for each in later if each[0].spec.is_tiny]
        for case, following in pairwise(cases):
            are_tiny = case.spec.is_tiny and following.spec.is_tiny
            if are_tiny and case.plan.world_size == following.plan.world_size:
                self._models[case.id] = following

    def turn_of(self, case: Case) -> int:
        """Which reference process has its model."""
        return self._turns.get(case.id, 0)

    def cases_during(self, case: Case) -> list[Case]:
        """Of the same model."""
        return self._later_cases.pop(case.id, [])

    def cases_of_later_models(self, case: Case) -> list[list[Case]]:
        return self._later_models.pop(case.id, [])

    def model_after(self, case: Case) -> Case | None:
        return self._models.pop(case.id, None)
