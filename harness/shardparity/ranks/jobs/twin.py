"""What each rank does."""

import gc
import os
import pickle
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardparity.catalog import hub_kernels
from shardparity.catalog.copying import copy_of, move
from shardparity.checks import load_check
from shardparity.checks.twin import Twin
from shardparity.compare.evidence import Holding
from shardparity.compare.mesh import replica_of
from shardparity.compare.messages import dumps
from shardparity.compare.observation import Observation
from shardparity.compare.replicas import Gradients
from shardparity.compare.slices import Read
from shardparity.core.abilities import splits_as_it_loads
from shardparity.core.case import Case
from shardparity.core.errors import ParityWarning, UnavailableError
from shardparity.core.results import Cost, Extent
from shardparity.diagnosis import examination
from shardparity.inputs.batch import Batch
from shardparity.inputs.calls import Call
from shardparity.parallelizers.mesh import mesh_for
from shardparity.parallelizers.protocol import Context
from shardparity.ranks.determinism import notes_on_determinism
from shardparity.ranks.devices import find_devices
from shardparity.ranks.jobs.measuring import measuring, tracing
from shardparity.ranks.jobs.models import arithmetic_of, build_for, dtype_of
from shardparity.ranks.jobs.parts import PartKeeper
from shardparity.ranks.jobs.setup import parallelizer_for


@dataclass
class Briefing:
    batch: Batch
    stream: list[Batch]
    calls: list[Call]
    impossible: dict[str, str]
    scripts: dict[int, dict[str, Any]]
    draws: dict[int, bool]
    settled: dict[str, torch.Tensor]
    """Weights that are to replace those of the model as it is built."""


@dataclass
class Report:
    observation: Observation
    holdings: list[Holding]
    reads: set[Read]
    gradients: Gradients
    notes: list[str]
    cost: Cost
    shares_a_device: bool


_prepared: list[tuple[Twin, nn.Module | None]] = []


def prepare(case: Case, briefing: bytes, registering: dict[str, str]) -> None:
    """Everything that comes before the parallelizer's own work, which alone runs against the case's timeout."""
    settings, told = case.settings, pickle.loads(briefing)
    device, dtype = find_devices(settings.device).claim(dist.get_rank()), dtype_of(settings)
    if "SHARDPARITY_APART" in os.environ and (case.check == "checkpoint" or splits_as_it_loads(case.methods)):
        raise UnavailableError("the machines share no folder to save in; set TMPDIR to one that all of them mount")
    parallelizer = parallelizer_for(settings, registering)
    replica = replica_of(case.plan, dist.get_rank())
    batch = told.batch.dealt(replica, case.plan.replicas)
    context = Context(
        plan=case.plan,
        mesh=mesh_for(case.plan, device),
        device=device,
        # Not the batch that is judged, which a tracer could bake in unnoticed.
        example_inputs=batch.to(device, dtype).rolled(-1).labelled,
        options=case.options,
    )
    model = move(build_for(case).model, device)
    if told.settled:
        model.load_state_dict(told.settled, strict=False)
    if settings.hub_kernels:
        hub_kernels.use_in(model)
    twin = Twin(
        model=model,
        batch=batch,
        task=case.spec.task,
        is_tiny=case.spec.is_tiny,
        calls=told.calls,
        is_last_turn=case.is_last_turn,
        settings=settings.for_checks(),
        dtype=dtype,
        device=device,
        replica=replica,
        replicas=case.plan.replicas,
        stream=told.stream,
        microbatches_a_pass=case.plan.microbatches_a_pass,
        impossible=told.impossible,
        script=told.scripts.get(replica, {}),
        may_draw=told.draws[replica],
        folder=_scratch_folder(),
        methods=case.methods,
        arithmetic=arithmetic_of(settings),
        parallelizer=parallelizer,
        context=context,
    )
    _prepared[:] = [(twin, copy_of(model) if case.plan.dp > 1 else None)]


def _scratch_folder() -> Path:
    """It goes with the pool's folder. No rank writes to it before all are prepared."""
    folder = Path(os.environ["SHARDPARITY_SCRATCH"])
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    return folder


def take_prepared() -> Twin:
    return _prepared.pop()[0]


def examine(case: Case, parts: Extent) -> bytes:
    return dumps(examination.examine(case.check, take_prepared(), parts))


def observe(case: Case, parts_folder: Path) -> bytes:
    twin, spare = _prepared.pop()
    twin.onlooker = PartKeeper(parts_folder, dist.get_rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ParityWarning)
        with tracing(case, dist.get_rank()), measuring(twin.device) as cost:
            observation = load_check(case.check).observe(twin)
        gradients = {} if spare is None else twin.gradients_after_one_pass(spare)
    notes = [str(warning.message) for warning in caught if issubclass(warning.category, ParityWarning)]
    notes += notes_on_determinism(caught) + ([hub_kernels.note_on_use()] if case.settings.hub_kernels else [])
    if shares := twin.device.type != "cpu" and dist.get_backend() == "gloo":
        notes.append("there are fewer devices than ranks, so ranks shared them, over gloo")
    report = dumps(Report(observation, twin.holdings, twin.watch.reads, gradients, notes, cost, shares))
    del twin, spare
    # A split model is full of cycles, and the next case needs its memory. A tiny one's are young, and quick to find.
    gc.collect(1 if case.spec.is_tiny else 2)
    return report
