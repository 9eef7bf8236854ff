"""What is worked out from a user's config before its cases run: whether it fits in memory, or divides at full size."""

from collections import defaultdict
from dataclasses import replace

from shardparity.core.case import Case
from shardparity.core.spec import ModelSpec
from shardparity.matrix import Ask, Selection


def sized_up(selection: Selection, ask: Ask) -> Selection:
    by_spec: dict[ModelSpec, list[Case]] = defaultdict(list)
    for case in (case for case in selection.cases if case.spec.has_a_config):
        by_spec[case.spec].append(case)
    changed: list[Case] = []
    for spec, cases in by_spec.items():
        if spec.is_checkpoint:
            lost = ask(".parallelizers.full_size:first_layers_remarks", spec) if spec.layers else []
            cases = [replace(case, notes=tuple(lost)) for case in cases]
            changed += map(_against, cases, ask(".ranks.jobs.memory:exact_dtypes", cases))
        else:
            plans = list(dict.fromkeys(case.plan for case in cases))
            remarks = ask(".parallelizers.full_size:full_size_remarks", spec, plans)
            changed += [replace(case, notes=tuple(remarks[case.plan])) for case in cases]
    by_id = {case.id: case for case in changed}
    notes = dict.fromkeys(note for case in changed for note in case.notes)
    return replace(
        selection, cases=[by_id.get(case.id, case) for case in selection.cases], readings=[*selection.readings, *notes]
    )


def _against(case: Case, exact: str) -> Case:
    note = f"{case.check} is judged against {exact}, since float64 would not fit in memory"
    return case if exact == case.exact else replace(case, exact=exact, notes=(*case.notes, note))
