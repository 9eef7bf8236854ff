"""What each rank does."""

import contextlib
import gc
import shutil
import warnings
from pathlib import Path

import torch.distributed as dist

from shardparity.cases.case import Case
from shardparity.catalog import hub_kernels
from shardparity.catalog.build import Built
from shardparity.catalog.copying import copy_of, move
from shardparity.config.parallelizers import splits_as_it_loads
from shardparity.diagnosis.conclusion import Record
from shardparity.parallelizers.mesh import mesh_for
from shardparity.parallelizers.protocol import Context
from shardparity.results.result import Extent
from shardparity.subjects.call_log import CallLog
from shardparity.subjects.ranks import MeshRanks
from shardparity.subjects.twin import Twin
from shardparity.system.allocator import close_gaps
from shardparity.system.errors import ParityWarning, UnavailableError
from shardparity.system.pickling import Pickled
from shardparity.tensors.gathering import from_every_rank
from shardparity.tensors.messages import pickled
from shardparity.workers import environment, joining
from shardparity.workers.checks import check_module, trace
from shardparity.workers.covering import paused, unreached_lines
from shardparity.workers.determinism import notes_on_determinism
from shardparity.workers.devices import find_devices, idle_cores
from shardparity.workers.measuring import measuring, tracing
from shardparity.workers.messages import RankInputs, RankReport
from shardparity.workers.models import arithmetic_of, build_for, dtype_of
from shardparity.workers.parallelizer import ParallelizerWorker, stated
from shardparity.workers.parts import PartKeeper


class RankWorker(ParallelizerWorker):
    """In the order of their use: `connect`, `load`, and for each case `prepare`, then `observe` or `trace`."""

    def __init__(self) -> None:
        super().__init__()
        self._scratch, self._shares_a_folder = Path(), True
        self._twin: Twin | None = None
        self._ahead: dict[str, Built] = {}

    def connect(self, folder: Path, size: int, device: str, is_launched: bool = False) -> None:
        joining.join(
            joining.launchers_store(folder) if is_launched else joining.local_store(folder, size), size, device
        )
        self._scratch = folder / "scratch"
        self._shares_a_folder = not is_launched or all(from_every_rank(folder.is_dir()))

    try_a_collective = staticmethod(environment.collective)

    def build_ahead(self, case: Case) -> None:
        """While it would be idle. Whatever fails is left to that case to find."""
        with contextlib.suppress(Exception):
            self._ahead = {case.id: build_for(case)}

    def prepare(self, case: Case, inputs: Pickled[RankInputs]) -> None:
        """Everything that comes before the parallelizer's own work, which alone runs against the case's timeout."""
        settings, plan, given = case.settings, case.plan, inputs.load()
        device, dtype = find_devices(settings.device).claim(dist.get_rank()), dtype_of(settings)
        if not self._shares_a_folder and (case.traits.needs_shared_folder or splits_as_it_loads(case.methods)):
            raise UnavailableError("the machines share no folder to save in; set TMPDIR to one that all of them mount")
        ranks = MeshRanks(plan, getattr(self.parallelizer, "answers_on_every_stage", False))
        batch = given.batch.dealt(ranks.replica, plan.replicas)
        # Not the batch that is judged, which a tracer could bake in unnoticed.
        examples = batch.to(device, dtype).rolled(-1).labelled
        context = Context(
            plan=plan,
            mesh=mesh_for(plan, device),
            device=device,
            example_inputs=examples,
            options=case.options,
            sums_gradients=bool(stated(self.parallelizer).get("sums_gradients")),
        )
        built = self._ahead.pop(case.id, None) or build_for(case)
        model = move(built.model, device)
        if given.loaded_weights:
            model.load_state_dict(given.loaded_weights, strict=False)
        if settings.hub_kernels:
            hub_kernels.use_in(model)
        if ranks.rank == 0:
            # No rank writes to it before all are prepared.
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch.mkdir()
        self._twin = Twin(
            case=case,
            model=model,
            dtype=dtype,
            device=device,
            ranks=ranks,
            batch=batch,
            stream=given.stream,
            loss=built.own_inputs.loss if built.own_inputs else None,
            calls=CallLog(case, given.calls, given.impossible, given.choices[ranks.replica].to_follow()),
            may_draw=given.draws[ranks.replica],
            arithmetic=arithmetic_of(settings),
            folder=self._scratch,
            parallelizer=self.parallelizer,
            context=context,
            unmeasured=paused if settings.cover else contextlib.nullcontext,
        )

    def observe(self, case: Case, parts_folder: Path) -> Pickled[RankReport]:
        path = parts_folder / f"report-{dist.get_rank()}" if case.spec.is_checkpoint else None
        # Stages mostly take turns.
        with idle_cores(case, case.plan.world_size // case.plan.pp):
            report = pickled(_observe(case, self.take_twin(), parts_folder), path)
        # A tiny model's cycles are young, and quick to find.
        gc.collect(1 if case.spec.is_tiny else 2)
        close_gaps()
        return report

    def trace(self, extent: Extent) -> Pickled[Record]:
        return pickled(trace(self.take_twin(), extent))

    def take_twin(self) -> Twin:
        twin, self._twin = self._twin, None
        assert twin is not None, "prepare() comes first"
        return twin


def _observe(case: Case, twin: Twin, parts_folder: Path) -> RankReport:
    twin.calls.hooks = PartKeeper(parts_folder, dist.get_rank())
    spare = copy_of(twin.model) if case.plan.dp > 1 else None
    covering = (
        unreached_lines(twin.parallelizer, twin.model, case.spec.location)
        if case.settings.cover
        else contextlib.nullcontext()
    )
    with warnings.catch_warnings(record=True) as caught, covering as unreached:
        warnings.simplefilter("always", ParityWarning)
        with tracing(case, dist.get_rank()), measuring(twin.device) as cost:
            observation = check_module(case.check).observe(twin)
        gradients = {} if spare is None else twin.gradients_after_one_pass(spare)
    notes = [str(warning.message) for warning in caught if issubclass(warning.category, ParityWarning)]
    notes += notes_on_determinism(caught) + ([hub_kernels.note_on_use()] if case.settings.hub_kernels else [])
    if shares := twin.device.type != "cpu" and dist.get_backend() == "gloo":
        notes.append("there are fewer devices than ranks, so ranks shared them, over gloo")
    return RankReport(
        observation,
        twin.holdings,
        twin.watch.reads,
        gradients,
        notes,
        cost,
        shares,
        twin.products or [],
        twin.hint,
        unreached,
    )
