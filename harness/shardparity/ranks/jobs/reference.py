"""The unsplit control and the verdict, in a process that never loads the parallelizer under test."""

import contextlib
import copy
import pickle
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from shardparity.catalog.build import build
from shardparity.catalog.dropout import without_dropout
from shardparity.catalog.tiny import growth_for
from shardparity.checks import load_check
from shardparity.checks.subject import Subject
from shardparity.compare.baseline import Baseline, take_baseline
from shardparity.compare.evidence import holding_of, weigh
from shardparity.compare.heads import pool_heads
from shardparity.compare.mesh import replica_of
from shardparity.compare.noise import nudge
from shardparity.compare.observation import Observation, digest
from shardparity.compare.precision import cast
from shardparity.compare.replicas import doubt_replicas, gradients_of, something_to_differentiate
from shardparity.compare.slices import doubt_slices
from shardparity.compare.verdict import judge
from shardparity.core.case import Case
from shardparity.core.errors import PlanError, UnavailableError, UsageError, one_line, some_of
from shardparity.core.results import Verdict
from shardparity.core.settings import Settings
from shardparity.core.spec import ModelSpec, Source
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
    growth: int
    replicas: int
    model: nn.Module
    batch: Batch
    notes: list[str]
    impossible: dict[str, str] = field(default_factory=dict)
    _baselines: dict[str, list[Baseline]] = field(default_factory=dict)

    def baselines(self, check: str) -> list[Baseline]:
        """One for each replica's rows."""
        if check not in self._baselines:
            dtype, atol, rtol = _dtype(self.settings), self.settings.atol, self.settings.rtol
            batches = (self.batch.dealt(replica, self.replicas) for replica in range(self.replicas))
            self._baselines[check] = [
                take_baseline(partial(self._observe, check, batch), dtype, atol, rtol) for batch in batches
            ]
        return self._baselines[check]

    @cached_property
    def has_gradients(self) -> bool:
        device, dtype = find_devices(self.settings.device).claim(0), _dtype(self.settings)
        model = without_dropout(copy.deepcopy(self.model)).train().to(device)
        with contextlib.suppress(Exception):
            if (total := something_to_differentiate(model(**self.batch.to(device, dtype).labelled))) is not None:
                total.backward()
                return bool(gradients_of(model))
        return False

    def _observe(self, check: str, batch: Batch, dtype: torch.dtype, nudge_seed: int | None) -> Observation:
        settings = self.settings
        device = find_devices(settings.device).claim(0)
        place = supporting(dtype, device) if dtype == torch.float64 else device
        model = cast(copy.deepcopy(self.model), dtype).to(place)
        if nudge_seed is not None:
            nudge(model, settings.seed + nudge_seed)
        subject = Subject(
            model=model,
            batch=batch,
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


# Consecutive cases mostly share a model.
_latest: list[Reference] = []


def declined(case: Case, registering: dict[str, str]) -> str | None:
    parallelizer = parallelizer_for(case.settings, registering)
    return reason_to_decline(parallelizer, _reference(case).model, case.plan)


def control(case: Case) -> bytes:
    """Runs the check on the unsplit model, and returns what the ranks need in order to do the same."""
    reference = _reference(case)
    try:
        reference.baselines(case.check)
    except UnavailableError:
        raise
    except Exception as error:
        raise UnavailableError(f"the unsplit model raised {one_line(error)}") from error
    if case.plan.dp > 1 and not reference.has_gradients:
        raise UnavailableError("the unsplit model gives no gradients, and they are the evidence for dp")
    return pickle.dumps(Briefing(reference.batch, reference.impossible, case.plan.dp > 1))


def verdict(case: Case, answers: list[bytes]) -> Verdict:
    reference, plan = _reference(case), case.plan
    reports: list[Report] = [pickle.loads(answer) for answer in answers]
    whole = holding_of(reference.model)
    weighed = [weigh(plan, whole, list(split)) for split in zip(*(r.holdings for r in reports), strict=True)]
    doubts = (
        *(doubt for _, doubt in weighed),
        doubt_replicas(plan, [report.gradients for report in reports]),
        doubt_slices(plan, reference.model, [report.reads for report in reports]),
    )
    baselines = [reference.baselines(case.check)[replica_of(plan, rank)] for rank in range(plan.world_size)]
    observations = [report.observation for report in reports]
    pooled = pool_heads(plan, [baseline.observation for baseline in baselines], observations)
    judged = judge(baselines, observations, next(filter(None, doubts), None))

    notes = [*reference.notes, *(note for report in reports for note in report.notes), *judged.notes]
    if pooled:
        notes.append(f"each rank returned its own heads, which were judged side by side: {some_of(pooled)}")
    if case.check == "forward":
        notes += [f"the unsplit model cannot {step} ({why})" for step, why in reference.impossible.items()]
    return judged.model_copy(update={"evidence": weighed[0][0], "notes": list(dict.fromkeys(notes))})


def _reference(case: Case) -> Reference:
    spec, settings, replicas = case.spec, case.settings, case.plan.replicas
    growth = growth_for(case.plan) if spec.source is Source.TINY else 1
    known = [(each.spec, each.settings, each.growth, each.replicas) for each in _latest]
    if known != [(spec, settings, growth, replicas)]:
        _latest.clear()
        try:
            built = build(spec, settings.seed, settings.attention, growth)
            if built.own_inputs is None:
                batch = make_batch(built.model, spec, settings.seed, settings.samples, replicas)
            else:
                batch = Batch(built.own_inputs)
        except (UsageError, UnavailableError):
            raise
        except Exception as error:
            raise UnavailableError(f"the unsplit model or its inputs cannot be built: {one_line(error)}") from error
        _require_different_rows(batch, replicas)
        # Rounded to the tested dtype first, so that the float64 run starts from the very same numbers.
        model, rounded = cast(built.model, _dtype(settings)), batch.to(torch.device("cpu"), _dtype(settings))
        _latest.append(Reference(spec, settings, growth, replicas, model, rounded, built.notes + batch.notes))
    return _latest[0]


def _require_different_rows(batch: Batch, replicas: int) -> None:
    """Replicas that were dealt equal rows would agree without exchanging anything."""

    def contents(replica: int) -> tuple[str, ...]:
        leaves = tree_leaves(batch.dealt(replica, replicas).labelled)
        return tuple(digest(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))

    if replicas > 1 and (batch.rows < replicas or len(set(map(contents, range(replicas)))) < replicas):
        raise PlanError(f"its inputs have too few different rows for {replicas} replicas; give more, or use fewer")


def _dtype(settings: Settings) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, settings.dtype)
    return dtype
