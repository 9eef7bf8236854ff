"""Which later case an idle worker can begin on."""

from collections.abc import Sequence
from itertools import groupby, pairwise, takewhile

from shardparity.core.case import Case

DEPTH = 3
RANKS_DONE = "done"
"""The file in a case's folder by which the reference process learns that its verdict is wanted."""


class Lookahead:
    def __init__(self, cases: Sequence[Case] = ()) -> None:
        """Tiny models alone, since two real ones may not fit in memory."""
        self._controls: dict[str, list[Case]] = {}
        self._models: dict[str, Case] = {}
        sharing = [list(alike) for _, alike in groupby(cases, lambda case: case.control_key)]
        for at, alike in enumerate(sharing):
            tiny = list(takewhile(lambda case: case.spec.is_tiny, (each[0] for each in sharing[at : at + DEPTH + 1])))
            self._controls |= {case.id: tiny[1:] for case in alike}
        for case, following in pairwise(cases):
            are_tiny = case.spec.is_tiny and following.spec.is_tiny
            if are_tiny and case.spec != following.spec and case.plan.world_size == following.plan.world_size:
                self._models[case.id] = following

    def __bool__(self) -> bool:
        return any(self._controls.values())

    def controls_during(self, case: Case) -> list[Case]:
        """Several, since a quick case's ranks would wait for a slow one's control."""
        return self._controls.pop(case.id, [])

    def model_after(self, case: Case) -> Case | None:
        return self._models.pop(case.id, None)
