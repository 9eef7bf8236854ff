"""The second run of a check, in which the reference and the twin are both traced."""

import contextlib
from dataclasses import dataclass

import torch
from torch import nn

from shardparity.checks import load_check
from shardparity.checks.subject import Onlooker, Subject
from shardparity.compare.observation import Observation
from shardparity.core.plan import Plan
from shardparity.core.results import Diagnosis, Extent
from shardparity.diagnosis.changes import Before, Inventory, changes_of
from shardparity.diagnosis.descent import BACKWARD, FORWARD, Descent
from shardparity.diagnosis.matching import Runs
from shardparity.diagnosis.trace import Episode, Tracer

# After an update every value differs a little, and what `roundtrip` and `checkpoint` find is not computed by modules.
_MOST_EPISODES = {"training": 1, "dropout": 1, "checkpoint": 1, "roundtrip": 0}


@dataclass
class Record:
    episodes: list[Episode]
    inventory: Inventory | None


class _EnoughError(BaseException):
    """Not an Exception, which a check may take for a step that the model cannot make."""


class _Examiner(Onlooker):
    def __init__(self, check: str, extent: Extent) -> None:
        self._most_episodes, self._parts = _MOST_EPISODES.get(check) if extent.is_traced else 0, extent.parts
        # The others split several twins, and what is wrong may lie in any.
        self._stops_early = check in ("checkpoint", "roundtrip")
        self._before: Before | None = None
        self.tracer: Tracer | None = None
        self.inventory: Inventory | None = None

    def before_split(self, subject: Subject, model: nn.Module) -> None:
        self.tracer = Tracer(model, self._most_episodes)
        if not subject.is_reference:
            self._before = Before(subject.as_loaded(model))

    def after_split(self, subject: Subject, twin: nn.Module) -> None:
        if self._before:
            self.inventory = self._before.inventory(twin, subject.shards(twin, None))
        if self._most_episodes == 0 and self._stops_early:
            raise _EnoughError
        if self.tracer:
            self.tracer.attach(twin)

    def before_running(self) -> None:
        if self.tracer:
            if self._stops_early and len(self.tracer.episodes) == self._most_episodes:
                raise _EnoughError
            self.tracer.begin_episode()

    def after_part(self, seen: Observation) -> None:
        if len(seen.parts) == self._parts:
            raise _EnoughError


def examine(check: str, subject: Subject, extent: Extent) -> Record:
    """Takes the check as far as the end of that part."""
    subject.onlooker = examiner = _Examiner(check, extent)
    with contextlib.suppress(_EnoughError):
        load_check(check).observe(subject)
    return Record(examiner.tracer.episodes if examiner.tracer else [], examiner.inventory)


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
