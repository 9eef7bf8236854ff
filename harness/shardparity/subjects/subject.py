"""What a check is given: a model that it can split, call and join without knowing how."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from shardparity import compat
from shardparity.cases.case import Case
from shardparity.cases.progress import count_a_pass
from shardparity.catalog.attention import wants_an_eager_copy, with_eager_attention
from shardparity.catalog.determinism import for_training
from shardparity.catalog.own_inputs import OwnLoss
from shardparity.compare.observation import Observation
from shardparity.compare.precision import comparable
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.inputs.batch import Arguments, Batch
from shardparity.inputs.calls import Call
from shardparity.subjects.call_log import CallLog
from shardparity.subjects.ranks import Ranks
from shardparity.system.seeds import derive_seed
from shardparity.tensors.seeding import reseed
from shardparity.tensors.weights import Place, Shard

Mode = contextlib.AbstractContextManager[Any]


@dataclass(kw_only=True)
class Subject(ABC):
    """The reference or the twin. Cases with one `reference_key` share the reference, so no check reads the plan."""

    is_reference: ClassVar[bool]

    case: Case
    model: nn.Module
    """Unsplit, in eval mode, and the check's own to change."""
    dtype: torch.dtype
    device: torch.device
    batch: Batch
    """This replica's rows."""
    stream: list[Batch]
    """The batches to train on, with the rows of all replicas."""
    loss: OwnLoss | None
    """The user's own, if the model came with one."""
    ranks: Ranks
    """This rank's place, and collectives over plain values."""
    calls: CallLog
    """Makes the varied calls, so that a failure names its call."""
    arithmetic: Callable[[], Mode]
    """A simulated device's."""
    may_draw: bool
    """Watching for random numbers is slow, so it stops where the reference has drawn none."""
    has_drawn: bool = False
    measures_noise: bool = False
    """It is the reference's float64 run or a nudged one, of which only the floats count."""
    lent: Observation | None = None
    """For the reference's plain run, what it has seen already in the check that its noise is from."""
    _mode: Mode = field(default_factory=contextlib.nullcontext)
    _pass: str = ""

    def __post_init__(self) -> None:
        # A split may put an attention of its own in its place.
        self._attention = compat.attention_implementation(self.model)

    @abstractmethod
    def split(self, model: nn.Module, plan: Plan | None = None) -> Any:
        """Under the case's plan, unless another is given."""

    @abstractmethod
    def as_loaded(self, model: nn.Module) -> nn.Module:
        """The unsplit model that a twin of this one must equal."""

    @abstractmethod
    def trainer(self, twin: nn.Module, plan: Plan | None, places: Mapping[str, Place], **settings: Any) -> Any: ...

    @abstractmethod
    def scratch_folder(self) -> contextlib.AbstractContextManager[str | Path]:
        """One that all ranks share."""

    def join(self, twin: nn.Module) -> nn.Module:
        return twin

    def shards(self, twin: nn.Module, plan: Plan | None) -> Mapping[str, Shard]:
        return {}

    def save_pretrained(self, twin: Any, folder: Path) -> None:
        twin.save_pretrained(folder)

    @abstractmethod
    def unavailable_if_unsplit(self, why: str) -> None:
        """What the unsplit model does is no fault of a split, so the reference raises. A twin goes on, to be judged."""

    @abstractmethod
    def note_if_unsplit(self, note: str) -> None: ...

    def for_training(self) -> nn.Module:
        """Its model in training mode, without dropout and without a cache."""
        return for_training(self.model)

    @cached_property
    def settings(self) -> Settings:
        return self.case.settings.for_checks()

    def fresh_batch(self) -> Batch:
        return self.batch.to(self.device, self.dtype)

    def microbatches(self, first: int, count: int) -> list[Arguments]:
        return self.dealt([self.stream[number % len(self.stream)] for number in range(first, first + count)])

    def dealt(self, batches: list[Batch]) -> list[Arguments]:
        """A lone row is every replica's."""
        count = self.ranks.replicas if batches[0].rows >= self.ranks.replicas else 1
        dealt = (batch.dealt(replica, count) for replica in self.ranks.trained_here(count) for batch in batches)
        every = [batch.to(self.device, self.dtype).labelled for batch in dealt]
        if (stages := self.settings.training.stage_inputs) is None:
            return every
        # What no stage takes is dropped for the reference too.
        return [{key: value for key, value in each.items() if any(key in keys for keys in stages)} for each in every]

    def eager_copy(self) -> nn.Module | None:
        """Of the model before it is split."""
        is_wanted = wants_an_eager_copy(self.model, self.case.spec.is_tiny, self.settings)
        return with_eager_attention(self.model) if is_wanted else None

    def usual_call(self, words: str, *kinds: str) -> Call:
        """With this replica's own rows."""
        attention = "eager" if "eager" in kinds else self._attention
        return Call(", ".join(filter(None, [words, attention])), self.batch, kinds)

    @contextlib.contextmanager
    def running(self, training: bool = False, seeded_apart: bool = False) -> Iterator[None]:
        """Every call of a model is made within this. All ranks start from one seed, unless they are `seeded_apart`."""
        seed = derive_seed(self.settings.seed, f"call{self._pass}")
        reseed(seed + self.ranks.rank * seeded_apart, self.device)
        self.calls.hooks.before_running()
        if self.case.weights_folder and not self.ranks.rank:
            unsplit = "the unsplit model" + " in float64" * (self.dtype == torch.float64)
            count_a_pass(self.case.weights_folder, unsplit if self.is_reference else "the ranks")
        same_draws = comparable(self.dtype, lambda: setattr(self, "has_drawn", True), self.may_draw)
        with self.arithmetic(), same_draws, self._mode:
            yield

    @contextlib.contextmanager
    def within(self, mode: Mode, seed: int = 0) -> Iterator[None]:
        """Meanwhile the model runs under this mode, and from another seed. Each stage of a pipeline has its own."""
        self._mode, self._pass = mode, f" {seed} {self.ranks.stage}"
        try:
            yield
        finally:
            self._mode, self._pass = contextlib.nullcontext(), ""
