"""What a check is handed: a model that it can split, call and join without knowing how."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from shardparity.compare.evidence import Holding, holding_of
from shardparity.compare.precision import comparable
from shardparity.core.errors import one_line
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

    def split(self, model: nn.Module) -> Any:
        twin = _module(self.parallelizer.parallelize(model, self.context), "parallelize")
        self.holdings.append(holding_of(twin))
        return twin

    def join(self, twin: Any) -> nn.Module:
        return _module(self.parallelizer.deparallelize(twin, self.context), "deparallelize")

    def on_any_rank(self, condition: bool) -> bool:
        conditions = [False] * dist.get_world_size()
        dist.all_gather_object(conditions, condition)
        return any(conditions)

    def may_be_silent(self) -> bool:
        stages = self.context.plan.pp
        early = stages > 1 and self.context.mesh.get_local_rank("pp") < stages - 1
        return early and self.settings.parallelizer != "builtin"

    def optionally(self, step: str, take: Callable[[], Any]) -> Any:
        return None if step in self.impossible else take()


def _module(returned: Any, method: str) -> nn.Module:
    if not isinstance(returned, nn.Module):
        raise TypeError(f"{method} returned {type(returned).__name__}; it must return the model, a torch.nn.Module")
    return returned
