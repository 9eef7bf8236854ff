"""What a check is handed: a model that it can split, call and join without knowing how."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from shardparity.catalog.dropout import without_dropout
from shardparity.compare.evidence import Holding, holding_of
from shardparity.compare.mesh import place_along
from shardparity.compare.precision import comparable
from shardparity.compare.replicas import Gradients, gradients_of, something_to_differentiate
from shardparity.compare.slices import Watch
from shardparity.core.errors import one_line
from shardparity.core.plan import ENDS
from shardparity.core.seeds import derive_seed
from shardparity.core.settings import Settings
from shardparity.core.spec import Task
from shardparity.inputs.batch import Arguments, Batch
from shardparity.parallelizers.protocol import Context


@dataclass(kw_only=True)
class Subject:
    """As it stands, the reference: splitting and joining change nothing."""

    is_reference: ClassVar[bool] = True

    model: nn.Module
    """Unsplit, in eval mode, and the check's own to change."""
    batch: Batch
    task: Task
    settings: Settings
    dtype: torch.dtype
    device: torch.device
    impossible: dict[str, str] = field(default_factory=dict)
    """The optional steps that the unsplit model cannot take, and why."""

    def split(self, model: nn.Module) -> Any:
        return model

    def join(self, twin: Any) -> nn.Module:
        model: nn.Module = twin
        return model

    def on_any_rank(self, condition: bool) -> bool:
        """Collective, so that all ranks go on alike."""
        return condition

    def may_be_silent(self) -> bool:
        """Whether this rank is an early stage of a third party's pipeline, which may return None."""
        return False

    def fresh_batch(self) -> Batch:
        return self.batch.to(self.device, self.dtype)

    def call(self, model: Any, arguments: Arguments) -> Any:
        torch.manual_seed(derive_seed(self.settings.seed, "call"))
        with torch.no_grad(), comparable(self.dtype, self.device):
            return model(**arguments)

    def optionally(self, step: str, take: Callable[[], Any]) -> Any:
        """A step that not every model has. The twin must take it if the unsplit model can."""
        if step not in self.impossible:
            try:
                return take()
            except Exception as error:
                self.impossible[step] = one_line(error, 120)
        return None


@dataclass(kw_only=True)
class Twin(Subject):
    """The subject on one rank, split by the parallelizer under test."""

    is_reference: ClassVar[bool] = False

    parallelizer: Any
    context: Context
    holdings: list[Holding] = field(default_factory=list)
    """What this rank held after each split."""
    watch: Watch = field(default_factory=Watch)
    _is_split: bool = False

    def split(self, model: nn.Module) -> Any:
        twin = _module(self.parallelizer.parallelize(model, self.context), "parallelize")
        self.holdings.append(holding_of(twin))
        self._is_split = True
        return twin

    def join(self, twin: Any) -> nn.Module:
        self._is_split = False
        return _module(self.parallelizer.deparallelize(twin, self.context), "deparallelize")

    def call(self, model: Any, arguments: Arguments) -> Any:
        """The slices that a model reads are watched in the very calls that are judged, while it is split."""
        is_serialized = any(self.context.plan.slices(end) > 1 for end in ENDS)
        with self.watch if is_serialized and self._is_split else contextlib.nullcontext():
            return super().call(model, arguments)

    def gradients_after_one_pass(self, model: nn.Module) -> Gradients:
        """Splits a model that no check has touched, since this is evidence and no part of any check."""
        twin = _module(self.parallelizer.parallelize(without_dropout(model).train(), self.context), "parallelize")
        with torch.enable_grad(), comparable(self.dtype, self.device):
            total = something_to_differentiate(twin(**self.fresh_batch().labelled))
            if self.on_any_rank(total is None) or total is None:
                return {}
            total.backward()
        return gradients_of(twin)

    def on_any_rank(self, condition: bool) -> bool:
        conditions = [False] * dist.get_world_size()
        dist.all_gather_object(conditions, condition)
        return any(conditions)

    def may_be_silent(self) -> bool:
        plan = self.context.plan
        early = place_along(plan, "pp", dist.get_rank()) < plan.pp - 1
        return early and self.settings.parallelizer != "builtin"

    def optionally(self, step: str, take: Callable[[], Any]) -> Any:
        return None if step in self.impossible else take()


def _module(returned: Any, method: str) -> nn.Module:
    if not isinstance(returned, nn.Module):
        raise TypeError(f"{method} returned {type(returned).__name__}; it must return the model, a torch.nn.Module")
    return returned
