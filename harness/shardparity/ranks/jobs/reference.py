"""The unsplit control and the verdict, in a process that never loads the parallelizer under test."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from shardparity import compat
from shardparity.catalog.blame import is_the_models
from shardparity.catalog.shrinking.growth import growth_for
from shardparity.compare.baseline import Baseline
from shardparity.compare.evidence import weigh
from shardparity.compare.heads import pool_heads
from shardparity.compare.mesh import replica_of
from shardparity.compare.messages import dumps
from shardparity.compare.noise import NUDGED_RUNS
from shardparity.compare.observation import Observation
from shardparity.compare.patches import doubt_patches
from shardparity.compare.replicas import doubt_replicas
from shardparity.compare.slices import doubt_slices
from shardparity.compare.stages import excuse_other_stages_caches
from shardparity.compare.standard import LIMITS
from shardparity.compare.verdict import judge
from shardparity.core.case import Case
from shardparity.core.errors import DeviceError, UnavailableError, UnsupportedError, UsageError, one_line, some_of
from shardparity.core.results import Cost, Diagnosis, Extent, Finding, Outcome, Verdict
from shardparity.core.spec import Source
from shardparity.diagnosis.examination import conclude
from shardparity.diagnosis.symptoms import Symptoms
from shardparity.ranks.jobs.control import Control, Reference
from shardparity.ranks.jobs.models import dtype_of
from shardparity.ranks.jobs.parts import kept_parts
from shardparity.ranks.jobs.twin import Briefing, Report
from shardparity.ranks.lookahead import DEPTH

Made = TypeVar("Made")
# Between these ratios, the runs that an abridged control left out could change the verdict.
_SURELY_RIGHT, _SURELY_WRONG = 5, 10_000
# With one row, all of a call's error may come from one number, such as a logit. A right split then exceeds ten times
# the largest of three runs about once in a thousand calls. So below this ratio, more runs are taken.
_CLOSE_CALL, _NUDGES_FOR_A_CLOSE_CALL = 100, 8
_WITH_MASTER_WEIGHTS = ("training", "checkpoint")
# Consecutive cases mostly share a model. A tiny one is built ahead for its next plans too.
_latest: list[tuple[Any, Reference]] = []


def control(case: Case) -> bytes:
    """Runs the check on the unsplit model, and returns what the ranks need in order to do the same."""
    reference = reference_for(case)
    try:
        done = reference.control(case)
    except (UsageError, UnavailableError, DeviceError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not is_the_models(error):
            raise
        raise UnavailableError(f"the unsplit model raised {one_line(error)}") from error
    if case.plan.dp > 1 and not reference.gradients:
        raise UnavailableError("the unsplit model gives no gradients, and they are the evidence for dp")
    choices = done.impossible, dict(done.scripts), done.draws
    return dumps(Briefing(reference.batch, done.stream, done.calls.made, *choices, reference.settled))


def verdict(case: Case, answers: list[bytes]) -> Verdict:
    reference, plan = reference_for(case), case.plan
    done = reference.control(case)
    reports: list[Report] = [pickle.loads(answer) for answer in answers]
    whole = reference.holding
    if case.check in _WITH_MASTER_WEIGHTS and dtype_of(case.settings).itemsize < 4:
        whole = [replace(held, bytes=held.bytes and 4 * held.elements) for held in whole]
    weighed = [weigh(plan, whole, list(split)) for split in zip(*(r.holdings for r in reports), strict=True)]
    doubts = (
        doubt_patches(reference.model, case.settings.parallelizer) if case.spec.source is Source.FUNCTION else None,
        *(doubt for _, doubt in weighed),
        doubt_replicas(plan, reference.gradients, [report.gradients for report in reports]) if plan.dp > 1 else None,
        done.doubt,
        doubt_slices(plan, reference.model, [report.reads for report in reports]),
        *(f"{lack}; describe them in a recipe, or give inputs of your own" for lack in reference.batch.lacks),
    )
    judged = _judge(case, [report.observation for report in reports], next(filter(None, doubts), None))
    if done.against_cpu:
        is_to_blame = done.against_cpu.outcome is Outcome.MISMATCH and judged.outcome is not Outcome.MISMATCH
        judged = (done.against_cpu if is_to_blame else judged).model_copy(
            update={"device_ratio": done.against_cpu.ratio}
        )
    notes = [*reference.notes, *done.notes, *(note for report in reports for note in report.notes), *judged.notes]
    notes += (
        [f"these kinds of call were skipped: {', '.join(skipped)}"] if (skipped := case.settings.skip_calls) else []
    )
    peaks = [report.cost.peak_bytes for report in reports if report.cost.peak_bytes is not None]
    facts = {
        "evidence": weighed[0][0],
        "calls_left_out": done.impossible | done.calls.left_out,
        "notes": list(dict.fromkeys(notes)),
        "cost": Cost(seconds=max(report.cost.seconds for report in reports), peak_bytes=max(peaks, default=None)),
        "shared_devices": any(report.shares_a_device for report in reports),
        "attention": compat.attention_implementation(reference.model),
    }
    return judged.model_copy(update=facts)


def verdict_so_far(case: Case, parts_folder: Path) -> Verdict | None:
    """On the parts of the check that the ranks finished before one failed, if those differ."""
    observations = kept_parts(parts_folder, [baseline.observation for baseline in _baselines(case)])
    judged = _judge(case, observations, None) if observations else None
    return judged if judged and judged.findings else None


def parts_to_examine(case: Case, findings: list[Finding]) -> Extent:
    """As far as the first wrong number, or without one, the first wrong value."""
    numbers = {finding.key for finding in findings if finding.position is not None}
    keys, seen = numbers or {finding.key for finding in findings}, _baselines(case)[0].observation
    first = next((at for at, key in enumerate(seen.values) if key in keys), len(seen.values) if numbers else 0)
    parts = next((number + 1 for number, end in enumerate(seen.parts) if first < end), None)
    return Extent(parts, is_traced=bool(numbers))


def diagnosis(case: Case, symptoms: Diagnosis, parts: Extent, answers: list[bytes]) -> Diagnosis:
    records = [pickle.loads(answer) for answer in answers]
    return conclude(symptoms, reference_for(case).examine(case, parts), records, case.plan, dtype_of(case.settings))


def _baselines(case: Case, control: Control | None = None) -> list[Baseline]:
    baselines = (control or reference_for(case).control(case)).baselines
    return [baselines[replica_of(case.plan, rank)] for rank in range(case.plan.world_size)]


def _judge(case: Case, observations: list[Observation], doubt: str | None) -> Verdict:
    baselines, notes = _baselines(case), []
    references = [baseline.observation for baseline in baselines]
    if pooled := pool_heads(case.plan, references, observations):
        notes.append(f"each rank returned its own heads, which were judged side by side: {some_of(pooled)}")
    if excuse_other_stages_caches(case.plan, references, observations):
        notes.append("each stage returned the cache of its own layers")
    reference = reference_for(case)

    def judged_by(baselines: list[Baseline]) -> Verdict:
        symptoms = Symptoms(reference.model, case.plan, baselines, observations)
        return judge(baselines, observations, doubt, symptoms.diagnose if case.settings.diagnosis else None)

    judged = judged_by(baselines)
    done, ratio = reference.control(case), judged.ratio or 0
    if _SURELY_RIGHT < ratio < _CLOSE_CALL and done.calls.made and judged.limit == LIMITS[torch.float32]:
        judged = judged_by(_baselines(case, reference.full_control(case, _NUDGES_FOR_A_CLOSE_CALL)))
    elif _SURELY_RIGHT < ratio < _SURELY_WRONG and done.is_abridged:
        judged = judged_by(_baselines(case, reference.full_control(case, NUDGED_RUNS)))
    return judged.model_copy(update={"notes": judged.notes + notes})


def reference_for(case: Case) -> Reference:
    key = (case.spec, case.settings, growth_for(case.plan, case.spec), case.plan.replicas)
    if not (found := next((each for each in _latest if each[0] == key), None)):
        _latest[:] = [each for each in _latest[-DEPTH:] if case.spec.is_tiny and each[0][0] == case.spec]
        _latest.append(found := (key, or_unavailable(lambda: Reference(case))))
    return found[1]


def or_unavailable(build: Callable[[], Made]) -> Made:
    try:
        return build()
    except (UsageError, UnavailableError, UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not is_the_models(error):
            raise
        raise UnavailableError(f"the unsplit model or its inputs cannot be built: {one_line(error)}") from error
