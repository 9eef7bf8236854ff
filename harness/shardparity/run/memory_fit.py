"""What is worked out from a user's config before its cases run: whether it fits in memory, or divides at full size."""

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from shardparity.cases.case import Case
from shardparity.cases.spec import ModelSpec
from shardparity.run.matrix import Selection

if TYPE_CHECKING:
    from shardparity.workers.catalog import CatalogWorker


def with_memory_fit(selection: Selection, catalog: "CatalogWorker") -> Selection:
    by_spec: dict[ModelSpec, list[Case]] = defaultdict(list)
    for case in (case for case in selection.cases if case.spec.has_a_config):
        by_spec[case.spec].append(case)
    changed: list[Case] = []
    for spec, cases in by_spec.items():
        if spec.is_checkpoint:
            lost = catalog.first_layers_remarks(spec) if spec.layers else []
            changed += catalog.fitted([replace(case, notes=tuple(lost)) for case in cases])
        else:
            plans = list(dict.fromkeys(case.plan for case in cases))
            remarks = catalog.full_size_remarks(spec, plans)
            changed += [replace(case, notes=tuple(remarks[case.plan])) for case in cases]
    by_id = {case.id: case for case in changed}
    notes = dict.fromkeys(note for case in changed for note in case.notes)
    return replace(
        selection, cases=[by_id.get(case.id, case) for case in selection.cases], readings=[*selection.readings, *notes]
    )
