"""The subject on one rank, split by the parallelizer under test."""

import contextlib
import copy
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import config, utils
from torch.utils.hooks import RemovableHandle

from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import for_training
from shardparity.config.parallelizers import is_trusted, splits_as_it_loads
from shardparity.config.plan import ENDS, REPLICA_AXES, Plan
from shardparity.evidence.activations import Products, WatchProducts
from shardparity.evidence.narrowing import why_rounded
from shardparity.evidence.replicas import Gradients, gradients_of, something_to_differentiate
from shardparity.evidence.slices import Watch
from shardparity.evidence.weights import Holding, holding_of
from shardparity.inputs.batch import Batch
from shardparity.parallelizers.mesh import mesh_for
from shardparity.parallelizers.protocol import Context, reason_to_decline
from shardparity.parallelizers.training.trainer import Trainer
from shardparity.subjects.reloading import load_like, load_whole
from shardparity.subjects.sequence_shards import SequenceShards
from shardparity.subjects.subject import Subject
from shardparity.system.allocator import release_memory
from shardparity.system.errors import ParityWarning, PlanError
from shardparity.tensors.calling import call_with, for_the_model
from shardparity.tensors.mapping import own_weights
from shardparity.tensors.weights import Place, Shard

# Past its limit, torch.compile would run the model uncompiled.
_MOST_SHAPES = 64


@dataclass(kw_only=True)
class Twin(Subject):
    is_reference: ClassVar[bool] = False

    parallelizer: Any
    context: Context
    folder: Path
    holdings: list[Holding] = field(default_factory=list)
    """What this rank held after each split."""
    watch: Watch = field(default_factory=Watch)
    products: Products | None = None
    """Of one call, where the plan has further axes."""
    hint: str | None = None
    """What would explain a mismatch."""
    unmeasured: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """For `--cover`. A split under another plan only loads a checkpoint, so its lines are not checked."""
    _shards: list[SequenceShards] = field(default_factory=list)
    _joining: list[RemovableHandle] = field(default_factory=list)
    _folders: Iterator[int] = field(default_factory=itertools.count)
    _is_split: bool = False

    def split(self, model: nn.Module, plan: Plan | None = None) -> Any:
        if plan is not None:
            with self.unmeasured():
                return self._parallelize(model, plan) if plan.splits else model
        if self.context.plan.further_axes and self.products is None:
            self._try_further_axes(copy_of(model).eval())
        self.calls.hooks.before_split(model)
        twin = self._parallelize(model, None)
        self._joining = [
            twin.register_forward_hook(lambda _, __, out, each=each: each.join(out)) for each in self._shards
        ]
        release_memory()
        self.holdings.append(holding_of(twin))
        self.hint = self.hint or why_rounded(twin, self.dtype)
        self._is_split = True
        self.calls.hooks.after_split(twin)
        return twin

    def as_loaded(self, model: nn.Module) -> nn.Module:
        return load_whole(model, self._saved(model)) if splits_as_it_loads(self.case.methods) else model

    def shards(self, twin: nn.Module, plan: Plan | None) -> Mapping[str, Shard]:
        declare, context = getattr(self.parallelizer, "shards", None), self._context(plan)
        return declare(twin, context) if callable(declare) and context.plan.splits else {}

    def save_pretrained(self, twin: Any, folder: Path) -> None:
        self.parallelizer.save_pretrained(twin, folder, self.context)
        dist.barrier()

    def scratch_folder(self) -> contextlib.nullcontext[Path]:
        return contextlib.nullcontext(self.folder)

    def unavailable_if_unsplit(self, why: str) -> None: ...
    def note_if_unsplit(self, note: str) -> None: ...

    def join(self, twin: nn.Module) -> nn.Module:
        self._is_split = False
        for hook in self._joining:
            hook.remove()
        return _module(self.parallelizer.deparallelize(twin, self.context), "deparallelize")

    def trainer(self, twin: nn.Module, plan: Plan | None, places: Mapping[str, Place], **settings: Any) -> Any:
        """The parallelizer's own, if it has one."""
        context, make = (
            dataclasses.replace(self._context(plan), places=places),
            getattr(self.parallelizer, "trainer", None),
        )
        own = make(twin, context, **settings) if make and context.plan.splits else None
        return own or Trainer(twin, context, **settings)

    def another_plan(self, model: nn.Module) -> Plan | None:
        """On the same ranks. Only a parallelizer that can decline says which plans it takes."""
        own = self.context.plan
        for axis in ("fsdp", "tp", "pp", "dp") if hasattr(self.parallelizer, "declines") and own.degrees else ():
            with contextlib.suppress(PlanError):
                plan = Plan.parse({axis: own.world_size}, "plan")
                if plan.degrees != own.degrees and not reason_to_decline(self.parallelizer, model, plan):
                    return plan
        return None

    @contextlib.contextmanager
    def running(self, training: bool = False, seeded_apart: bool = False) -> Iterator[None]:
        """The slices that a model reads are watched in the very calls that are judged, while it is split."""
        is_serialized = any(self.context.plan.slices(end) > 1 for end in ENDS)
        watch = self.watch if is_serialized and self._is_split else contextlib.nullcontext()
        splits_activations = self.context.plan.degrees.keys() - {"pp", *REPLICA_AXES}
        shapes = _static_shapes() if training and splits_activations else contextlib.nullcontext()
        with watch, shapes, super().running(training, seeded_apart):
            yield

    def gradients_after_one_pass(self, model: nn.Module) -> Gradients:
        """Splits a model that no check has touched, since this is evidence and no part of any check."""
        twin = self._parallelize(for_training(model), None)
        with torch.enable_grad(), Subject.running(self, training=True):
            total = something_to_differentiate(call_with(twin, self.fresh_batch().labelled))
            if self.ranks.any(total is None) or total is None:
                return {}
            total.backward()
        return gradients_of(twin)

    def _try_further_axes(self, model: nn.Module) -> None:
        """One call on a split of its own shows if the ranks share the work, and if they return shards of a sequence."""
        batch, mesh, watch = self.batch.to(self.device, self._dtype_of(model)), self.context.mesh, WatchProducts()
        assert mesh is not None
        with torch.no_grad(), Subject.running(self):
            unsplit = call_with(copy_of(model), copy.deepcopy(batch.labelled))
        twin = self._parallelize(model, None)
        with torch.no_grad(), Subject.running(self), torch.compiler.set_stance("force_eager"), watch:
            own = call_with(twin, batch.labelled)
        self.products = watch.products
        for axis in self.context.plan.further_axes:
            if found := SequenceShards.find(own, unsplit, mesh.get_group(axis), self.context.sums_gradients):
                self._shards.append(found)
                warnings.warn(str(found), ParityWarning, stacklevel=1)

    def _dtype_of(self, model: nn.Module) -> torch.dtype:
        """Master weights are wider than the tested dtype, and a parallelizer calls the model outside autocast."""
        return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), self.dtype)

    def _parallelize(self, model: nn.Module, plan: Plan | None) -> nn.Module:
        examples = Batch(for_the_model(self.context.example_inputs or {})).to(self.device, self._dtype_of(model)).inputs
        context = dataclasses.replace(self._context(plan), example_inputs=examples)
        if not splits_as_it_loads(self.case.methods):
            if not is_trusted(self.case.settings.parallelizer):
                own_weights(model)
            return _module(self.parallelizer.parallelize(model, context), "parallelize")
        load = partial(self.parallelizer.from_pretrained, type(model), self._saved(model), context)
        return load_like(model, lambda **settings: _module(load(**settings), "from_pretrained"))

    def _saved(self, model: Any) -> Path:
        folder = self.folder / f"given-{next(self._folders)}"
        if dist.get_rank() == 0:
            model.save_pretrained(folder)
        dist.barrier()
        return folder

    def _context(self, plan: Plan | None) -> Context:
        if plan is None:
            return self.context
        return dataclasses.replace(self.context, plan=plan, mesh=mesh_for(plan, self.device), options={})


def _module(returned: Any, method: str) -> nn.Module:
    if not isinstance(returned, nn.Module):
        raise TypeError(f"{method} returned {type(returned).__name__}; it must return the model, a torch.nn.Module")
    return returned


@contextlib.contextmanager
def _static_shapes() -> Iterator[None]:
    """torch 2.13 cannot trace a DTensor's backward pass for a dynamic length, and it is the check that varies it."""
    compiled_before = utils.counters["stats"]["unique_graphs"]
    with config.patch(automatic_dynamic_shapes=False, recompile_limit=_MOST_SHAPES):
        yield
    if utils.counters["stats"]["unique_graphs"] > compiled_before:
        note = "in training, torch.compile compiled each length anew unless it was given dynamic=True"
        warnings.warn(note, ParityWarning, stacklevel=1)
