"""What a check is handed: a model that it can split, call and join without knowing how."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from shardparity import compat
from shardparity.catalog.attention import wants_an_eager_copy, with_eager_attention
from shardparity.catalog.blame import is_the_models, require_working_device
from shardparity.checks.reloading import reloaded
from shardparity.compare.observation import Observation
from shardparity.compare.precision import comparable, reseed
from shardparity.core.abilities import splits_as_it_loads
from shardparity.core.calls import is_skipped
from shardparity.core.errors import one_line
from shardparity.core.plan import Plan
from shardparity.core.seeds import derive_seed
from shardparity.core.settings import Settings
from shardparity.core.spec import Task
from shardparity.inputs.batch import Arguments, Batch
from shardparity.inputs.calls import Call
from shardparity.parallelizers.protocol import Shard

Made = TypeVar("Made")


class Onlooker:
    """Told what a check does. This one does nothing about it."""

    def before_split(self, subject: "Subject", model: nn.Module) -> None: ...

    def after_split(self, subject: "Subject", twin: nn.Module) -> None: ...

    def before_running(self) -> None: ...

    def before_call(self, call: Call | None) -> None: ...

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
    is_tiny: bool = False
    settings: Settings
    dtype: torch.dtype
    device: torch.device
    replica: int = 0
    replicas: int = 1
    stream: list[Batch] = field(default_factory=list)
    """The batches to train on, with the rows of all replicas."""
    microbatches_a_pass: int = 1
    calls: list[Call] = field(default_factory=list)
    """Those that the check makes beside its usual ones."""
    is_last_turn: bool = True
    """Of cases that share the varied calls out, only these split a second time for the usual ones."""
    halves: Callable[[Call], list[Call]] = lambda call: []
    """The reference's way to take apart a call that it cannot make."""
    impossible: dict[str, str] = field(default_factory=dict)
    """The optional calls that the unsplit model cannot make, and why."""
    optional: set[str] = field(default_factory=set)
    """The optional calls that have been made."""
    script: dict[str, Any] = field(default_factory=dict)
    """The choices that the plain reference run made, and every other run follows."""
    known: dict[str, Any] = field(default_factory=dict)
    """What any check has found out about the unsplit model and its batch, for the others."""
    is_plain_run: bool = False
    """The reference's first run, in the tested dtype and with the weights as they are."""
    may_draw: bool = True
    """Watching for random numbers is slow, so it stops where the reference has drawn none."""
    has_drawn: bool = False
    notes: list[str] = field(default_factory=list)
    folder: Path = Path()
    """For a twin, an empty folder that all ranks share."""
    methods: frozenset[str] = frozenset()
    """Those of the protocol that the parallelizer has."""
    arithmetic: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """A simulated device's."""
    onlooker: Onlooker = field(default_factory=Onlooker)
    _mode: contextlib.AbstractContextManager[Any] = field(default_factory=contextlib.nullcontext)
    _pass: str = ""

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

    @property
    def stage(self) -> int:
        return 0

    def from_same_stage(self, value: Made) -> list[Made]:
        """Collective. From the ranks that work on this one's rows and layers."""
        return [value]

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
        return self.dealt([self.stream[number % len(self.stream)] for number in range(first, first + count)])

    def dealt(self, batches: list[Batch]) -> list[Arguments]:
        """The reference trains on the rows of every replica, one replica after another. A lone row is everyone's."""
        count = self.replicas if batches[0].rows >= self.replicas else 1
        replicas = range(count) if self.is_reference else [self.replica % count]
        dealt = (batch.dealt(replica, count) for replica in replicas for batch in batches)
        every = [batch.to(self.device, self.dtype).labelled for batch in dealt]
        if (stages := self.settings.training.stage_inputs) is None:
            return every
        # What no stage takes is dropped for the reference too.
        return [{key: value for key, value in each.items() if any(key in keys for keys in stages)} for each in every]

    def skips(self, kind: str) -> bool:
        return is_skipped(kind, self.settings.skip_calls) or (kind == "frozen" and not self.is_last_turn)

    def eager_copy(self) -> nn.Module | None:
        """Of the model before it is split."""
        return (
            with_eager_attention(self.model) if wants_an_eager_copy(self.model, self.is_tiny, self.settings) else None
        )

    def usual_call(self, words: str, *kinds: str, model: nn.Module | None = None) -> Call:
        """With this replica's own rows."""
        attention = compat.attention_implementation(model or self.model)
        return Call(", ".join(filter(None, [words, attention])), self.batch, kinds)

    @contextlib.contextmanager
    def running(self, training: bool = False) -> Iterator[None]:
        reseed(self._seed(), self.device)
        self.onlooker.before_running()
        with self.arithmetic(), comparable(self.dtype, self._note_a_draw, self.may_draw), self._mode:
            yield

    @contextlib.contextmanager
    def within(self, mode: contextlib.AbstractContextManager[Any], seed: int = 0) -> Iterator[None]:
        """Meanwhile the model runs under this mode, and from another seed. Each stage of a pipeline has its own."""
        self._mode, self._pass = mode, f" {seed} {self.stage}"
        try:
            yield
        finally:
            self._mode, self._pass = contextlib.nullcontext(), ""

    @contextlib.contextmanager
    def seeded_apart(self) -> Iterator[None]:
        yield

    def call(self, model: Any, arguments: Arguments) -> Any:
        with self.running(), torch.no_grad():
            return model(**arguments)

    def make(self, seen: Observation, call: Call, run: Callable[[Call], Made]) -> Made:
        """Runs a call as a part of the check, so that a failure in it is known by its name."""
        self.onlooker.before_call(call)
        made = run(call)
        seen.calls[call.words] = call.kinds
        self.keep(seen)
        self.onlooker.before_call(None)
        return made

    def optionally(self, seen: Observation, call: Call, run: Callable[[Call], Made]) -> Made | None:
        """A call that not every model can make. The twin must make it if the unsplit model can."""
        if call.words in seen.calls or any(map(self.skips, call.kinds)):
            return None
        if call.words not in self.impossible:
            count = len(seen.values)
            self.optional.add(call.words)
            try:
                return self.make(seen, call, run)
            except Exception as error:
                if not (self.is_reference and is_the_models(error)):
                    raise
                if self.device.type != "cpu":
                    require_working_device()
                self.impossible[call.words] = one_line(error, 120)
                seen.values = dict(itertools.islice(seen.values.items(), count))
        if (key := f"in place of {call.words}") not in self.script:
            self.script[key] = self.halves(call)
        for half in self.script[key]:
            self.optionally(seen, half, run)
        return None

    def _note_a_draw(self) -> None:
        self.has_drawn = True

    def _seed(self) -> int:
        return derive_seed(self.settings.seed, f"call{self._pass}")
