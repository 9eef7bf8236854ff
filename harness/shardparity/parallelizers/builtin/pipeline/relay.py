"""Takes one call through all the stages, and brings its output or its exception to every rank."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import Cache

from shardparity.parallelizers.builtin.pipeline.backward import Backward, Leaves
from shardparity.parallelizers.builtin.pipeline.effects import Snapshot
from shardparity.parallelizers.builtin.pipeline.microbatches import (
    Arguments,
    Axes,
    find_axes,
    join,
    require_rows_apart,
    split_rows,
)
from shardparity.parallelizers.builtin.pipeline.replay import Replay, Site
from shardparity.parallelizers.builtin.pipeline.spread import MissingRowsError, Service
from shardparity.parallelizers.builtin.pipeline.stage import TapeStage
from shardparity.parallelizers.builtin.pipeline.tape import Failure, Tape
from shardparity.parallelizers.builtin.wire import Wire
from shardparity.parallelizers.wrapping import Forward
from shardparity.system.errors import ParityWarning, one_line


class Relay:
    def __init__(self, forward: Forward, sites: list[Site], wire: Wire, microbatches: int) -> None:
        self._forward, self._sites, self._wire, self._microbatches = forward, sites, wire, microbatches
        self._is_last = sites[-1].is_last
        self._stages: dict[int, TapeStage] = {}
        # By kind of call. All ranks must agree on the keys; the last stage alone knows the axes.
        self._axes: dict[str, Axes] = {}
        self._indivisible: set[str] = set()

    def run(self, call: Arguments, training: bool, whole: bool, service: Service, leaves: Leaves | None) -> Any:
        """`leaves` are given where the output is to carry gradients."""
        self._service, self._leaves = service, leaves
        try:
            return self._run(call, training, whole)
        finally:
            del self._service, self._leaves

    def _run(self, call: Arguments, training: bool, whole: bool) -> Any:
        rows = split_rows(call.rows, self._microbatches)
        # In training mode, micro-batches would change batch statistics and disagree on LayerDrop.
        if training or whole or len(rows) == 1 or call.kind in self._indivisible:
            return self._whole(call, seed=int(torch.randint(2**48, ())) if training else None)
        try:
            return self._in_parts(call, rows)
        except MissingRowsError:
            raise
        except Exception as error:
            reason = one_line(error)
        # If the arguments are at fault, and not the cutting, the error returns here.
        output = self._whole(call, seed=None)
        self._indivisible.add(call.kind)
        warnings.warn(f"ran the batch as one micro-batch: {reason}", ParityWarning, stacklevel=2)
        return output

    def _whole(self, call: Arguments, seed: int | None) -> Any:
        def work(site: Site, _: int, tape: Tape) -> Any:
            return self._finish(tape, call) if site.is_last else self._advance(site, tape, call)

        return self._through_stages(call, Tape([], seed), 1, work, lambda made: made[0])

    def _in_parts(self, call: Arguments, rows: list[slice]) -> Any:
        kind, count = call.kind, len(rows)
        axes = self._axes.get(kind, {})
        sizes = [part.stop - part.start for part in rows]
        if is_new := kind not in self._axes:
            # The first rows once more, in another number. That shows which axes run along the rows, and if rows mix.
            sizes.append(1 if sizes[0] > 1 else 2)
            rows = [*rows, slice(sizes[-1])]

        def work(site: Site, index: int, tape: Tape) -> Tape:
            return self._advance(site, tape, call.select(rows[index]))

        def conclude(tapes: list[Tape]) -> Any:
            nonlocal axes
            axes = find_axes(tapes, sizes) if len(set(sizes)) > 1 else axes
            if is_new:
                require_rows_apart(tapes[0], tapes[-1], axes)
            return self._finish(join(tapes[:count], sizes[:count], axes), call)

        output = self._through_stages(call, Tape([]), len(rows), work, conclude)
        self._axes[kind] = axes
        return output

    def _through_stages(
        self,
        call: Arguments,
        blank: Tape,
        count: int,
        work: Callable[[Site, int, Tape], Any],
        conclude: Callable[[list[Any]], Any],
    ) -> Any:
        """Every stage does its `work` on `count` micro-batches, and the last makes the output of what it made."""
        wire, before = self._wire, Snapshot((call.args, call.kwargs))
        own_errors: list[Exception] = []

        def attempt(action: Callable[[], Any], inputs: list[Any]) -> Any:
            try:
                return next((item for item in inputs if isinstance(item, Failure)), None) or action()
            except Exception as error:
                own_errors.append(error)
                return Failure(wire.stage, error)

        def step(site: Site, index: int, tape: Any) -> Any:
            tape = made[index] if tape is None else tape

            def act() -> Any:
                backward.receive(site.stage, index, tape)
                result = work(site, index, tape)
                if not site.is_last:
                    backward.send(site.stage, index, result)
                return result

            return attempt(act, [tape])

        backward = Backward(wire, self._leaves or Leaves(), self._service, self._sites, count)
        if count not in self._stages:
            self._stages[count] = TapeStage(wire, count)
        made: list[Any] = [blank] * count
        for site in self._sites:
            # A rank with several stages has a turn for each, and the last rank hands the tapes back to the first.
            if wire.stage == 0 and site.stage > 0:
                made = wire.receive(wire.stages - 1)
            made = self._stages[count].run(partial(step, site))
            if self._is_last and not site.is_last:
                wire.send(made, 0)

        output = attempt(lambda: conclude(made), made) if self._is_last else None
        record = attempt(lambda: _record(before, call, output), [output]) if self._is_last else None
        record = self._service.until_answered(record)
        if isinstance(record, Failure):
            before.restore()
            # A stage's own error still has its traceback.
            raise own_errors[0] if record.stage == wire.stage else record.noted()
        description, tensors, differentiable = record
        if self._leaves is not None:
            return before.repeat(description, backward.link(tensors, differentiable), self._sites[0].device)
        return output if self._is_last else before.repeat(description, tensors, self._sites[0].device)

    def _advance(self, site: Site, tape: Tape, call: Arguments) -> Tape:
        return Replay(site, tape).advance(lambda: self._forward(*call.args, **call.kwargs))

    def _finish(self, tape: Tape, call: Arguments) -> Any:
        arguments = (call.args, call.kwargs)
        return Replay(self._sites[-1], tape).finish(lambda: self._forward(*call.args, **call.kwargs), arguments)


def _record(before: Snapshot, call: Arguments, output: Any) -> tuple[bytes, list[torch.Tensor], list[bool]]:
    """A cache carries no gradients: they would lead a later call's backward pass into this one on some stages alone."""
    description, tensors = before.record(output)
    caches = [leaf for leaf in tree_leaves((output, call.args, call.kwargs)) if isinstance(leaf, Cache)]
    cached = {id(tensor) for tensor in Snapshot(caches).tensors}
    return description, tensors, [tensor.requires_grad and id(tensor) not in cached for tensor in tensors]
