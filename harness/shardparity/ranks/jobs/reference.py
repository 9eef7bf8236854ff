"""The unsplit control and the verdict, in a process that never loads the parallelizer under test."""

import copy
import pickle
from dataclasses import dataclass, field

import torch
from torch import nn

from shardparity.catalog.build import build
from shardparity.checks import load_check
from shardparity.checks.subject import Subject
from shardparity.compare.baseline import Baseline, take_baseline
from shardparity.compare.evidence import holding_of, weigh
from shardparity.compare.heads import pool_heads
from shardparity.compare.noise import nudge
from shardparity.compare.observation import Observation
from shardparity.compare.precision import cast
from shardparity.compare.verdict import judge
from shardparity.core.case import Case
from shardparity.core.errors import UnavailableError, UsageError, one_line, some_of
from shardparity.core.results import Verdict
from shardparity.core.settings import Settings
from shardparity.core.spec import ModelSpec
from shardparity.inputs.batch import Batch
from shardparity.inputs.make import make_batch
from shardparity.parallelizers.protocol import reason_to_decline
from shardparity.ranks.devices import find_devices, supporting
from shardparity.ranks.jobs.setup import parallelizer_for
from shardparity.ranks.jobs.twin import Briefing, Report


@dataclass
class Reference:
    spec: ModelSpec
    settings: Settings
    model: nn.Module
    batch: Batch
    notes: list[str]
    baselines: dict[str, Baseline] = field(default_factory=dict)
    impossible: dict[str, str] = field(default_factory=dict)

    def baseline(self, check: str) -> Baseline:
        settings = self.settings
        device = find_devices(settings.device).claim(0)

        def observe(dtype: torch.dtype, nudge_seed: int | None) -> Observation:
            place = supporting(dtype, device) if dtype == torch.float64 else device
            model = cast(copy.deepcopy(self.model), dtype).to(place)
            if nudge_seed is not None:
                nudge(model, settings.seed + nudge_seed)
            subject = Subject(
                model=model,
                batch=self.batch,
                task=self.spec.task,
                settings=settings,
                dtype=dtype,
                device=place,
                impossible=dict(self.impossible),
            )
            observation: Observation = load_check(check).observe(subject)
            if nudge_seed is None and dtype != torch.float64:
                self.impossible = subject.impossible
            return observation

        if check not in self.baselines:
            self.baselines[check] = take_baseline(observe, _dtype(settings), settings.atol, settings.rtol)
        return self.baselines[check]


# Consecutive cases mostly share a model.
_latest: list[Reference] = []


def declined(case: Case, registering: dict[str, str]) -> str | None:
    parallelizer = parallelizer_for(case.settings, registering)
    return reason_to_decline(parallelizer, _reference(case).model, case.plan)


def control(case: Case) -> bytes:
    """Runs the check on the unsplit model, and returns what the ranks need in order to do the same."""
    reference = _reference(case)
    try:
        reference.baseline(case.check)
    except UnavailableError:
        raise
    except Exception as error:
        raise UnavailableError(f"the unsplit model raised {one_line(error)}") from error
    return pickle.dumps(Briefing(reference.batch, reference.impossible))


def verdict(case: Case, answers: list[bytes]) -> Verdict:
    reference = _reference(case)
    reports: list[Report] = [pickle.loads(answer) for answer in answers]
    whole = holding_of(reference.model)
    weighed = [weigh(case.plan, whole, list(split)) for split in zip(*(r.holdings for r in reports), strict=True)]
    doubt = next((doubt for _, doubt in weighed if doubt), None)
    baseline, observations = reference.baseline(case.check), [report.observation for report in reports]
    pooled = pool_heads(case.plan, baseline.observation, observations)
    judged = judge(baseline, observations, doubt)

    notes = [*reference.notes, *(note for report in reports for note in report.notes), *judged.notes]
    if pooled:
        notes.append(f"each rank returned its own heads, which were judged side by side: {some_of(pooled)}")
    if case.check == "forward":
        notes += [f"the unsplit model cannot {step} ({why})" for step, why in reference.impossible.items()]
    return judged.model_copy(update={"evidence": weighed[0][0], "notes": list(dict.fromkeys(notes))})


def _reference(case: Case) -> Reference:
    spec, settings = case.spec, case.settings
    if not (_latest and (_latest[0].spec, _latest[0].settings) == (spec, settings)):
        _latest.clear()
        try:
            built = build(spec, settings.seed, settings.attention)
            if built.own_inputs is None:
                batch = make_batch(built.model, spec, settings.seed, settings.samples)
            else:
                batch = Batch(built.own_inputs)
        except (UsageError, UnavailableError):
            raise
        except Exception as error:
            raise UnavailableError(f"the unsplit model or its inputs cannot be built: {one_line(error)}") from error
        # Rounded to the tested dtype first, so that the float64 run starts from the very same numbers.
        model, rounded = cast(built.model, _dtype(settings)), batch.to(torch.device("cpu"), _dtype(settings))
        _latest.append(Reference(spec, settings, model, rounded, built.notes + batch.notes))
    return _latest[0]


def _dtype(settings: Settings) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, settings.dtype)
    return dtype
