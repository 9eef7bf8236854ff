"""One stage's pass through the model's own `forward`."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardparity import compat
from shardparity.catalog.units import Units
from shardparity.parallelizers.builtin.agreement import own_random_stream
from shardparity.parallelizers.builtin.pipeline.cache import StageCache
from shardparity.parallelizers.builtin.pipeline.dataflow import Dataflow, Source
from shardparity.parallelizers.builtin.pipeline.effects import Snapshot
from shardparity.parallelizers.builtin.pipeline.intercepting import Function, as_plain_code, intercepting
from shardparity.parallelizers.builtin.pipeline.layout import Layout
from shardparity.parallelizers.builtin.pipeline.tape import Absent, Entry, Tape
from shardparity.parallelizers.wrapping import Forward
from shardparity.tensors.seeding import reseed


@dataclass(frozen=True)
class Site:
    """One of this rank's stages."""

    stage: int
    device: torch.device
    units: Units
    layout: Layout
    stand_ins: list[torch.Tensor]
    """What the weights of other stages are made of here."""
    functions: set[Function]
    """The autograd functions that call units."""
    cache: StageCache
    draws: bool

    @property
    def is_last(self) -> bool:
        return self.stage == self.layout.stages - 1


class _Stop(BaseException):
    """Not an Exception, so that no handler in the model's code can swallow it."""


class Replay:
    """Used once, through `advance` or `finish`."""

    def __init__(self, site: Site, received: Tape) -> None:
        self._site, self._received = site, received
        self._flow = Dataflow()
        self._calls: Counter[str] = Counter()
        self._written: list[tuple[str, bytes, list[tuple[Absent, weakref.ref[Source]]]]] = []
        self._reach, self._generators = site.stage, list(received.generators)
        self._tape: Tape | None = None

    def advance(self, forward: Callable[[], Any]) -> Tape:
        """Runs as far as this stage's calls go, and returns the tape for whatever comes next."""
        with contextlib.suppress(_Stop), self._running():
            output = forward()
            self._tape = self._cut()
            del output
        assert self._tape is not None
        return self._tape

    def finish(self, forward: Callable[[], Any], arguments: Any) -> Any:
        """Runs to the end, head and loss included, and returns the model's output."""
        self._reach = self._site.layout.head
        with self._running():
            output = forward()
        self._flow.require(Snapshot((output, arguments)).tensors, "the output")
        return output

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        for stand_in in self._site.stand_ins:
            self._flow.mark(stand_in, Source("a weight of another stage", None))
        own_stream = own_random_stream(self._site.device, enabled=self._received.seed is not None)
        with own_stream, intercepting(self._site.units, self._call), self._flow.saving_copies():
            self._reseed()
            with as_plain_code(self._site.functions if torch.is_grad_enabled() else ()), self._flow:
                yield

    def _call(self, unit: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position, planned = self._calls.total(), self._site.layout.stage_of(unit, self._calls[unit])
        self._calls[unit] += 1
        if position >= len(self._received.entries) and planned > self._reach:
            self._tape = self._cut()
            raise _Stop
        before = Snapshot((args, kwargs, compat.output_collector()))
        if position < len(self._received.entries):
            output = self._repeat(unit, self._received.entries[position], before)
        else:
            with self._flow.paused():
                output = self._execute(unit, lambda: forward(*args, **kwargs), before)
        self._reseed()
        if self._site.draws and self._received.seed is None:
            with self._flow.paused():
                self._follow_draws(position)
        return output

    def _repeat(self, unit: str, entry: Entry, before: Snapshot) -> Any:
        if entry.unit != unit:
            raise RuntimeError(f"this stage calls {unit} where an earlier one called {entry.unit}; do inputs differ?")
        device = self._site.device
        with self._flow.paused():
            values = [None if isinstance(item, Absent) else item for item in entry.tensors]
            tensors = [item.placeholder(device) if isinstance(item, Absent) else item.clone() for item in entry.tensors]
            self._write(unit, entry.description, tensors, values)
        return before.repeat(entry.description, tensors, device)

    def _execute(self, unit: str, run: Callable[[], Any], before: Snapshot) -> Any:
        if not self._site.layout.can_run(unit, self._site.stage):
            raise RuntimeError(
                f"{unit} is called on stage {self._site.stage}, which does not hold it; "
                "set example_inputs to inputs of this kind before parallelize()"
            )
        self._flow.require(before.tensors, unit)
        with self._site.cache.showing():
            output = run()
        if self._reach != self._site.layout.head:
            description, tensors = before.record(output)
            # Copies, since the glue may write into what it is given.
            self._write(unit, description, tensors, [tensor.clone() for tensor in tensors])
        return output

    def _write(self, unit: str, description: bytes, tensors: list[torch.Tensor], values: list[Any]) -> None:
        slots = []
        for tensor, value in zip(tensors, values, strict=True):
            source = Source(f"an output of {unit}", value)
            self._flow.mark(tensor, source)
            slots.append((Absent(tensor.shape, tensor.dtype), weakref.ref(source)))
        self._written.append((unit, description, slots))

    def _cut(self) -> Tape:
        def keep(absent: Absent, source: Source | None) -> torch.Tensor | Absent:
            return absent if source is None or source.value is None else source.value

        entries = [
            Entry(unit, description, [keep(absent, source()) for absent, source in slots])
            for unit, description, slots in self._written
        ]
        return Tape(entries, self._received.seed, generators=tuple(self._generators)).noting_gradients()

    def _reseed(self) -> None:
        """A replayed call draws nothing, so each stretch of glue starts from a seed of its own."""
        if self._received.seed is not None:
            reseed(self._received.seed + self._calls.total(), self._site.device)

    def _follow_draws(self, position: int) -> None:
        """A replayed call draws nothing, so the generators are put where the call left them."""
        device = self._site.device
        sources = [torch, *([] if device.type == "cpu" else [torch.get_device_module(device)])]
        if position >= len(self._generators):
            self._generators.append(tuple(source.get_rng_state().numpy().tobytes() for source in sources))
            return
        for source, state in zip(sources, self._generators[position], strict=True):
            source.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
