"""Which later case an idle worker can begin on."""

from collections.abc import Sequence
from itertools import pairwise

from shardparity.core.case import Case


class Lookahead:
    def __init__(self, cases: Sequence[Case] = ()) -> None:
        """Tiny models alone, since two real ones may not fit in memory."""
        self._controls: dict[str, Case] = {}
        self._models: dict[str, Case] = {}
        first = cases[0] if cases else None
        for case, following in pairwise(cases):
            are_tiny = case.spec.is_tiny and following.spec.is_tiny
            if first and case.control_key != following.control_key:
                # From the first of the cases that share a control, which leaves the most time.
                self._controls |= {first.id: following} if are_tiny else {}
                first = following
            if are_tiny and case.spec != following.spec and case.plan.world_size == following.plan.world_size:
                self._models[case.id] = following

    def control_during(self, case: Case) -> Case | None:
        return self._controls.pop(case.id, None)

    def model_after(self, case: Case) -> Case | None:
        return self._models.pop(case.id, None)
