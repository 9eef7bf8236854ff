"""The unsplit model's runs and the verdict, in a process that never loads a third party's parallelizer."""

import contextlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardparity import compat
from shardparity.cases.case import Case
from shardparity.cases.lookahead import DEPTH, RANKS_DONE
from shardparity.cases.spec import Source
from shardparity.catalog.blame import or_unavailable
from shardparity.catalog.shrinking.growth import growth_for
from shardparity.compare.baseline import Baseline
from shardparity.compare.noise import NUDGED_RUNS, NUDGES_FOR_A_CLOSE_CALL
from shardparity.compare.observation import Measured, Observation
from shardparity.compare.standard import LIMITS
from shardparity.compare.verdict import CLOSE_CALL, decide
from shardparity.config.call_kinds import ADVICE_TO_SKIP, unkeyed
from shardparity.diagnosis.conclusion import Record, conclude
from shardparity.diagnosis.symptoms import Symptoms
from shardparity.evidence.activations import share_the_work
from shardparity.evidence.patches import why_patched
from shardparity.evidence.replicas import why_not_replicated
from shardparity.evidence.slices import why_not_serialized
from shardparity.evidence.weights import weigh
from shardparity.parallelizers.loading import load_parallelizer
from shardparity.parallelizers.protocol import reason_to_decline
from shardparity.results.result import (
    Cost,
    Diagnosis,
    Evidence,
    Extent,
    Failure,
    Finding,
    Outcome,
    Result,
    Verdict,
    unreached_by_all,
)
from shardparity.system.allocator import release_memory
from shardparity.system.errors import UnavailableError
from shardparity.system.pickling import Pickled
from shardparity.tensors.mesh import replica_of
from shardparity.tensors.messages import pickled
from shardparity.workers import repro
from shardparity.workers.memory import room_for_a_trace
from shardparity.workers.messages import RankInputs, RankReport
from shardparity.workers.models import dtype_of
from shardparity.workers.parts import kept_parts
from shardparity.workers.reference_runs import Reference, ReferenceRuns

# Between these ratios, the runs that abridged baselines left out could change the verdict.
_SURELY_RIGHT, _SURELY_WRONG = 5, 10_000
# The plain run is at most one noise from the exact value, so a float64 run could add at most 1 to a ratio.
_CLEAR = LIMITS[torch.float32] - 1
_NICENESS = 5


class ReferenceWorker:
    def __init__(self) -> None:
        # Consecutive cases mostly share a model. A tiny one is built ahead for its next plans too.
        self._latest: list[tuple[tuple[Any, ...], Reference]] = []

    def declines(self, case: Case) -> str | None:
        """For a trusted parallelizer alone, which is asked here so that the model is built once."""
        return reason_to_decline(load_parallelizer(case.settings.parallelizer), self._reference(case).model, case.plan)

    def run_unsplit(self, case: Case) -> Pickled[RankInputs]:
        """Runs the check on the unsplit model, and returns what the ranks need in order to do the same."""
        reference = self._reference(case)
        runs = or_unavailable(lambda: reference.runs(case), "raised")
        if case.plan.dp > 1 and not reference.gradients:
            raise UnavailableError("the unsplit model gives no gradients, and they are the evidence for dp")
        choices = runs.impossible, dict(runs.choices), runs.draws
        return pickled(RankInputs(reference.batch, runs.stream, runs.calls.made, *choices, reference.loaded_weights))

    def work_ahead(self, cases: list[Case], folder: Path | None) -> None:
        """With a folder, only until the ranks have finished that case. Whatever fails is left to its case to find."""
        # The ranks are waited for, and run against a timeout.
        os.nice(max(0, _NICENESS - os.nice(0)))
        for case in cases:
            with contextlib.suppress(Exception):
                self._reference(case).runs(case)
            if folder and (folder / RANKS_DONE).exists():
                break

    def verdict(self, case: Case, answers: list[Pickled[RankReport]]) -> Verdict:
        try:
            return self._verdict(case, [answer.load() for answer in answers])
        finally:
            release_memory()

    def _verdict(self, case: Case, reports: list[RankReport]) -> Verdict:
        reference = self._reference(case)
        runs, (evidence, lacking) = reference.runs(case), _evidence(reference, case, reports)
        verdict = _decide(reference, case, [report.observation for report in reports], lacking, None)
        notes = [
            *reference.notes,
            *runs.notes,
            *(note for report in reports for note in report.notes),
            *verdict.notes,
        ]
        if case.settings.skip_calls:
            notes.append(f"these kinds of call were skipped: {', '.join(case.settings.skip_calls)}")
        peaks = [report.cost.peak_bytes for report in reports if report.cost.peak_bytes is not None]
        facts = {
            "evidence": evidence,
            "calls_left_out": runs.impossible | runs.calls.left_out,
            "notes": list(dict.fromkeys(notes)),
            "cost": Cost(seconds=max(report.cost.seconds for report in reports), peak_bytes=max(peaks, default=None)),
            "shared_devices": any(report.shares_a_device for report in reports),
            "attention": compat.attention_implementation(reference.model),
        }
        if case.settings.cover:
            facts["unreached"] = unreached_by_all([report.unreached or {} for report in reports])
        if verdict.outcome is Outcome.MISMATCH and (hint := next(filter(None, (each.hint for each in reports)), None)):
            facts["message"] = f"{hint}. In {case.settings.dtype}, {verdict.message.partition(ADVICE_TO_SKIP)[0]}"
        return verdict.model_copy(update=facts)

    def verdict_after(self, case: Case, failure: Failure, parts_folder: Path) -> Verdict:
        """On the parts of the check that the ranks finished before one failed."""
        reference = self._reference(case)
        observations = kept_parts(parts_folder, [each.observation for each in _by_rank(case, reference.runs(case))])
        return _decide(reference, case, observations, None, failure)

    def extent_to_trace(self, case: Case, findings: list[Finding]) -> Extent:
        """As far as the first wrong number, or without one, the first wrong value."""
        numbers = {finding.key for finding in findings if finding.position is not None}
        keys = numbers or {finding.key for finding in findings}
        seen = self._reference(case).runs(case).baselines[0].observation
        first = next((at for at, key in enumerate(seen.values) if key in keys), len(seen.values) if numbers else 0)
        parts = next((number + 1 for number, end in enumerate(seen.parts) if first < end), None)
        return Extent(parts, is_traced=bool(numbers), most_bytes=room_for_a_trace(case))

    def diagnosis(self, case: Case, symptoms: Diagnosis, extent: Extent, answers: list[Pickled[Record]]) -> Diagnosis:
        unsplit, ranks = self._reference(case).trace(case, extent), [answer.load() for answer in answers]
        return conclude(symptoms, unsplit, ranks, case.plan, dtype_of(case.settings))

    def write_script(self, case: Case, result: Result, code: str | None, folder: Path) -> str:
        return repro.write(self._reference(case), case, result, code, folder)

    def _reference(self, case: Case) -> Reference:
        key = (case.spec, case.settings, growth_for(case.plan, case.spec), case.plan.replicas)
        if not (found := next((each for each in self._latest if each[0] == key), None)):
            self._latest = [each for each in self._latest[-DEPTH:] if case.spec.is_tiny and each[0][0] == case.spec]
            self._latest.append(found := (key, or_unavailable(lambda: Reference(case))))
        return found[1]


def _evidence(reference: Reference, case: Case, reports: list[RankReport]) -> tuple[Evidence, str | None]:
    """What the ranks held, and why a pass would prove nothing, if it would not."""
    whole, plan = reference.holding, case.plan
    if case.traits.has_master_weights and dtype_of(case.settings).itemsize < 4:
        whole = [replace(held, bytes=held.bytes and 4 * held.elements) for held in whole]
    shown = [axis for axis in plan.further_axes if share_the_work(plan, axis, [each.products for each in reports])]
    weighed = [
        weigh(plan, whole, list(split), shown) for split in zip(*(each.holdings for each in reports), strict=True)
    ]
    has_users_code = case.spec.source is Source.FUNCTION or case.settings.training.functions
    reasons = (
        why_patched(reference.model, case.settings.parallelizer) if has_users_code else None,
        *(lack for _, lack in weighed),
        why_not_replicated(plan, reference.gradients, [each.gradients for each in reports]) if plan.dp > 1 else None,
        reference.runs(case).inconclusive_reason,
        why_not_serialized(plan, reference.model, [each.reads for each in reports]),
        *(f"{lack}; describe them in a recipe, or give inputs of your own" for lack in reference.batch.lacks),
    )
    return weighed[0][0], next(filter(None, reasons), None)


def _decide(
    reference: Reference, case: Case, observations: list[Observation], lacking: str | None, failure: Failure | None
) -> Verdict:
    """A verdict that more runs could change is made again with them."""
    runs, plan = reference.runs(case), case.plan

    def diagnose(baselines: list[Baseline], pooled: list[Observation], findings: list[Finding]) -> Diagnosis:
        return Symptoms(reference.model, plan, baselines, pooled).diagnose(findings)

    diagnosing = diagnose if case.settings.diagnosis else None
    decide_by = partial(decide, plan=plan, device=runs.against_cpu, failure=failure, diagnose=diagnosing)
    verdict = decide_by(_by_rank(case, runs), observations, lacking)
    if runs.made is not None:
        further = reference.more_runs(case, partial(_calls_in_doubt, case, observations))
        while _is_doubtful(verdict, runs) and (more := next(further, None)):
            # A later run may find that a call which the ranks have made is no standard.
            made = [seen.without(more.impossible) for seen in observations]
            runs, verdict = more, decide_by(_by_rank(case, more), made, lacking)
        return verdict
    # With the usual small eps, all of an update's error comes from the one gradient that is nearest to zero.
    has_few_numbers = runs.calls.made or case.settings.training.functions
    ratio, limit = verdict.ratio or 0, LIMITS[torch.float32]
    is_near = has_few_numbers and verdict.limit == limit and _SURELY_RIGHT < ratio < CLOSE_CALL * limit
    is_close = is_near or verdict.may_be_chance
    is_open = runs.is_abridged and _SURELY_RIGHT < ratio < _SURELY_WRONG
    nudges = NUDGES_FOR_A_CLOSE_CALL if is_close else NUDGED_RUNS
    if (is_close or is_open) and (more := reference.same_calls_again(case, runs, nudges)):
        return decide_by(_by_rank(case, more), observations, lacking)
    return verdict


def _is_doubtful(verdict: Verdict, runs: ReferenceRuns) -> bool:
    ratio = verdict.ratio or 0
    return ratio > _CLEAR and (runs.nudges < NUDGED_RUNS or ratio < _SURELY_WRONG)


def _calls_in_doubt(case: Case, observations: list[Observation], runs: ReferenceRuns) -> set[str]:
    calls = set()
    for baseline, seen in zip(_by_rank(case, runs), observations, strict=True):
        for key, standard in baseline.standards.items():
            if isinstance(own := seen.values.get(key), Measured):
                # A rank's own heads are judged only beside the others'.
                is_whole = own.tensor.shape == standard.plain.shape
                if not is_whole or ((gap := standard.gap(own.tensor)) and not gap.ratio <= _CLEAR):
                    calls.add(unkeyed(key)[1])
    return calls


def _by_rank(case: Case, runs: ReferenceRuns) -> list[Baseline]:
    return [runs.baselines[replica_of(case.plan, rank)] for rank in range(case.plan.world_size)]
