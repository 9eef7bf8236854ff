"""The subject on one rank, split by the parallelizer under test."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from shardparity.catalog.steadying import for_training
from shardparity.checks.compiling import static_shapes
from shardparity.checks.reloading import load_like, load_whole
from shardparity.checks.subject import Made, Subject
from shardparity.compare.evidence import Holding, holding_of
from shardparity.compare.mesh import place_along, replica_of
from shardparity.compare.replicas import Gradients, gradients_of, something_to_differentiate
from shardparity.compare.slices import Watch
from shardparity.core.errors import PlanError
from shardparity.core.plan import ENDS, REPLICA_AXES, Plan
from shardparity.inputs.batch import Batch
from shardparity.parallelizers.mesh import mesh_for
from shardparity.parallelizers.plain_function import PlainFunction
from shardparity.parallelizers.protocol import Context, Shard, reason_to_decline
from shardparity.parallelizers.training.gathering import from_every_rank
from shardparity.parallelizers.training.trainer import Trainer


@dataclass(kw_only=True)
class Twin(Subject):
    is_reference: ClassVar[bool] = False

    parallelizer: Any
    context: Context
    holdings: list[Holding] = field(default_factory=list)
    """What this rank held after each split."""
    watch: Watch = field(default_factory=Watch)
    _folders: Iterator[int] = field(default_factory=itertools.count)
    _is_split: bool = False
    _is_seeded_apart: bool = False

    def split(self, model: nn.Module, plan: Plan | None = None) -> Any:
        """Under the case's plan, unless another is given."""
        if plan is not None:
            return self._parallelize(model, plan) if plan.splits else model
        self.onlooker.before_split(self, model)
        twin = self._parallelize(model, None)
        self.holdings.append(holding_of(twin))
        self._is_split = True
        self.onlooker.after_split(self, twin)
        return twin

    def as_loaded(self, model: nn.Module) -> nn.Module:
        return load_whole(model, self._saved(model)) if self.loads else model

    def shards(self, twin: nn.Module, plan: Plan | None) -> Mapping[str, Shard]:
        declare, context = getattr(self.parallelizer, "shards", None), self._context(plan)
        return declare(twin, context) if callable(declare) and context.plan.splits else {}

    def save_pretrained(self, twin: Any, folder: Path) -> None:
        self.parallelizer.save_pretrained(twin, folder, self.context)
        dist.barrier()

    def is_plain_function(self) -> bool:
        return isinstance(self.parallelizer, PlainFunction)

    def join(self, twin: Any) -> nn.Module:
        self._is_split = False
        return _module(self.parallelizer.deparallelize(twin, self.context), "deparallelize")

    def trainer(self, twin: nn.Module, plan: Plan | None, places: Any, settings: dict[str, Any]) -> Any:
        """The parallelizer's own, if it has one."""
        context, make = self._context(plan), getattr(self.parallelizer, "trainer", None)
        own = make(twin, context, **settings) if make and context.plan.splits else None
        return own or Trainer(twin, context, places=places, **settings)

    def another_plan(self, model: nn.Module) -> Plan | None:
        """On the same ranks. Only a parallelizer that can decline says which plans it takes."""
        own = self.context.plan
        for axis in ("fsdp", "tp", "pp", "dp") if hasattr(self.parallelizer, "declines") and own.degrees else ():
            with contextlib.suppress(PlanError):
                plan = Plan.parse({axis: own.world_size}, "plan")
                if plan.degrees != own.degrees and not reason_to_decline(self.parallelizer, model, plan):
                    return plan
        return None

    def is_distributed(self, plan: Plan | None) -> bool:
        return bool((plan or self.context.plan).degrees)

    @property
    def is_first_rank(self) -> bool:
        return dist.get_rank() == 0

    @property
    def is_last_rank(self) -> bool:
        return dist.get_rank() == dist.get_world_size() - 1

    def on_any_rank(self, condition: bool) -> bool:
        return any(from_every_rank(condition))

    def same_in_replica(self, value: Any) -> bool:
        return all(
            other == value for replica, other in from_every_rank((self.replica, value)) if replica == self.replica
        )

    @property
    def stage(self) -> int:
        return place_along(self.context.plan, "pp", dist.get_rank())

    def from_same_stage(self, value: Made) -> list[Made]:
        place = (self.replica, self.stage)
        return [each for other, each in from_every_rank((place, value)) if other == place]

    def across_replicas(self, values: list[float]) -> list[float]:
        if self.replicas == 1:
            return values
        plan = self.context.plan
        by_replica = {replica_of(plan, rank): each for rank, each in enumerate(from_every_rank(values))}
        return [value for _, each in sorted((by_replica | {self.replica: values}).items()) for value in each]

    def may_be_silent(self) -> bool:
        return self.stage < self.context.plan.pp - 1 and self.settings.parallelizer != "builtin"

    @contextlib.contextmanager
    def running(self, training: bool = False) -> Iterator[None]:
        """The slices that a model reads are watched in the very calls that are judged, while it is split."""
        is_serialized = any(self.context.plan.slices(end) > 1 for end in ENDS)
        watch = self.watch if is_serialized and self._is_split else contextlib.nullcontext()
        splits_activations = self.context.plan.degrees.keys() - {"pp", *REPLICA_AXES}
        shapes = static_shapes() if training and splits_activations else contextlib.nullcontext()
        with watch, shapes, super().running(training):
            yield

    @contextlib.contextmanager
    def seeded_apart(self) -> Iterator[None]:
        self._is_seeded_apart = True
        try:
            yield
        finally:
            self._is_seeded_apart = False

    def gradients_after_one_pass(self, model: nn.Module) -> Gradients:
        """Splits a model that no check has touched, since this is evidence and no part of any check."""
        twin = self._parallelize(for_training(model), None)
        with torch.enable_grad(), Subject.running(self, training=True):
            total = something_to_differentiate(twin(**self.fresh_batch().labelled))
            if self.on_any_rank(total is None) or total is None:
                return {}
            total.backward()
        return gradients_of(twin)

    def _parallelize(self, model: nn.Module, plan: Plan | None) -> nn.Module:
        # Master weights are wider than the tested dtype, and a parallelizer calls the model outside autocast.
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), self.dtype)
        examples = Batch(dict(self.context.example_inputs or {})).to(self.device, dtype).inputs
        context = dataclasses.replace(self._context(plan), example_inputs=examples)
        if not self.loads:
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

    def _seed(self) -> int:
        return super()._seed() + dist.get_rank() * self._is_seeded_apart


def _module(returned: Any, method: str) -> nn.Module:
    if not isinstance(returned, nn.Module):
        raise TypeError(f"{method} returned {type(returned).__name__}; it must return the model, a torch.nn.Module")
    return returned
