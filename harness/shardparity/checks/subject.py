"""What a check is handed: a model that it can split, call and join without knowing how."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from shardparity.checks.reloading import reloaded
from shardparity.compare.observation import Observation
from shardparity.compare.precision import comparable, reseed
from shardparity.core.abilities import splits_as_it_loads
from shardparity.core.errors import one_line
from shardparity.core.plan import Plan
from shardparity.core.seeds import derive_seed
from shardparity.core.settings import Settings
from shardparity.core.spec import Task
from shardparity.inputs.batch import Arguments, Batch
from shardparity.parallelizers.protocol import Shard


class Onlooker:
    """Told what a check does. This one does nothing about it."""

    def before_split(self, subject: "Subject", model: nn.Module) -> None: ...

    def after_split(self, subject: "Subject", twin: nn.Module) -> None: ...

    def before_running(self) -> None: ...

    def after_part(self, seen: Observation) -> None: ...


@dataclass(kw_only=True)
class Subject:
    """As it stands, the reference: splitting and joining change nothing."""

    is_reference: ClassVar[bool] = True

    model: nn.Module
    """Unsplit, in eval mode, and the check's own to change."""
    batch: Batch
    """This replica's rows."""
    task: Task
    settings: Settings
    dtype: torch.dtype
    device: torch.device
    replica: int = 0
    replicas: int = 1
    stream: list[Batch] = field(default_factory=list)
    """The batches to train on, with the rows of all replicas."""
    microbatches_a_pass: int = 1
    impossible: dict[str, str] = field(default_factory=dict)
    """The optional steps that the unsplit model cannot take, and why."""
    script: dict[str, Any] = field(default_factory=dict)
    """The choices that the plain reference run made, and every other run follows."""
    known: dict[str, Any] = field(default_factory=dict)
    """What any check has found out about the unsplit model and its batch, for the others."""
    may_draw: bool = True
    """Watching for random numbers is slow, so it stops where the plain reference run has drawn none."""
    has_drawn: bool = False
    notes: list[str] = field(default_factory=list)
    folder: Path = Path()
    """For a twin, an empty folder that all ranks share."""
    methods: frozenset[str] = frozenset()
    """Those of the protocol that the parallelizer has."""
    arithmetic: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """A simulated device's."""
    onlooker: Onlooker = field(default_factory=Onlooker)

    @property
    def loads(self) -> bool:
        return splits_as_it_loads(self.methods)

    def split(self, model: nn.Module, plan: Plan | None = None) -> Any:
        self.onlooker.before_split(self, model)
        model = self.as_loaded(model)
        self.onlooker.after_split(self, model)
        return model

    def as_loaded(self, model: nn.Module) -> nn.Module:
        """The unsplit model that a twin of this one must equal."""
        return reloaded(model) if self.loads else model

    def shards(self, twin: nn.Module, plan: Plan | None) -> Mapping[str, Shard]:
        return {}

    def save_pretrained(self, twin: Any, folder: Path) -> None:
        twin.save_pretrained(folder)

    def keep(self, seen: Observation) -> None:
        """Ends a part of the check. What it found is judged even if a later part raises or hangs."""
        seen.parts.append(len(seen.values))
        self.onlooker.after_part(seen)

    def join(self, twin: Any) -> nn.Module:
        model: nn.Module = twin
        return model

    def trainer(self, twin: nn.Module, plan: Plan | None, places: Any, settings: dict[str, Any]) -> Any:
        raise NotImplementedError("the reference has a training loop of its own")

    def another_plan(self, model: nn.Module) -> Plan | None:
        return None

    def is_distributed(self, plan: Plan | None) -> bool:
        return False

    @property
    def is_first_rank(self) -> bool:
        return True

    @property
    def is_last_rank(self) -> bool:
        return True

    def on_any_rank(self, condition: bool) -> bool:
        """Collective, so that all ranks go on alike."""
        return condition

    def same_in_replica(self, value: Any) -> bool:
        return True

    def across_replicas(self, values: list[float]) -> list[float]:
        return values

    def may_be_silent(self) -> bool:
        """Whether this rank is an early stage of a third party's pipeline, which may return None."""
        return False

    def is_plain_function(self) -> bool:
        return False

    def fresh_batch(self) -> Batch:
        return self.batch.to(self.device, self.dtype)

    def microbatches(self, first: int, count: int) -> list[Arguments]:
        """The reference trains on those of every replica, one replica after another."""
        replicas = range(self.replicas) if self.is_reference else [self.replica]
        batches = [self.stream[number % len(self.stream)] for number in range(first, first + count)]
        dealt = (batch.dealt(replica, self.replicas) for replica in replicas for batch in batches)
        every = [batch.to(self.device, self.dtype).labelled for batch in dealt]
        if (stages := self.settings.training.stage_inputs) is None:
            return every
        # What no stage takes is dropped for the reference too.
        return [{key: value for key, value in each.items() if any(key in keys for keys in stages)} for each in every]

    @contextlib.contextmanager
    def running(self, training: bool = False) -> Iterator[None]:
        reseed(self._seed(), self.device)
        self.onlooker.before_running()
        with self.arithmetic(), comparable(self.dtype, self._note_a_draw if self.may_draw else None):
            yield

    @contextlib.contextmanager
    def seeded_apart(self) -> Iterator[None]:
        yield

    def call(self, model: Any, arguments: Arguments) -> Any:
        with self.running(), torch.no_grad():
            return model(**arguments)

    def optionally(self, step: str, take: Callable[[], Any]) -> Any:
        """A step that not every model has. The twin must take it if the unsplit model can."""
        if step not in self.impossible:
            try:
                return take()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.impossible[step] = one_line(error, 120)
        return None

    def _note_a_draw(self) -> None:
        self.has_drawn = True

    def _seed(self) -> int:
        return derive_seed(self.settings.seed, "call")
