"""From the traces of the reference and the twin to the place where they part."""

from dataclasses import dataclass

import torch

from shardparity.config.plan import Plan
from shardparity.diagnosis.changes import Inventory, changes_of
from shardparity.diagnosis.descent import BACKWARD, FORWARD, Descent
from shardparity.diagnosis.matching import Runs
from shardparity.diagnosis.trace import Episode
from shardparity.results.result import Diagnosis


@dataclass
class Record:
    episodes: list[Episode]
    inventory: Inventory | None


def conclude(
    symptoms: Diagnosis, reference: list[list[Record]], ranks: list[Record], plan: Plan, dtype: torch.dtype
) -> Diagnosis:
    """`reference` has each replica's plain, float64 and nudged runs."""
    changed = changes_of([record.inventory for record in ranks if record.inventory])
    count = min(len(record.episodes) for record in (*ranks, *(record for runs in reference for record in runs)))
    for number in range(count):
        runs = [
            Runs(plain.episodes[number], exact.episodes[number], [run.episodes[number] for run in nudged])
            for plain, exact, *nudged in reference
        ]
        descent = Descent(runs, [record.episodes[number] for record in ranks], plan, dtype)
        if found := descent.diagnose(FORWARD) or descent.diagnose(BACKWARD):
            return found.model_copy(update={"changed": changed, "patterns": symptoms.patterns | found.patterns})
    # Among several weights that the values point to, one that the split changed is the likely cause.
    named = symptoms.suspects if symptoms.parameter else []
    cause = next((name for name in named if name in changed), symptoms.parameter)
    return symptoms.model_copy(update={"changed": changed, "parameter": cause})
