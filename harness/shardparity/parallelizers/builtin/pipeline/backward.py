"""Lets `loss.backward()` run through a pipelined call.

Within the call, weights and arguments are stood in for by leaves of their own. To the caller's autograd the whole
call is then one operation, so hooks, accumulation and other splits see an ordinary model.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardparity.parallelizers.builtin.pipeline.replay import Site
from shardparity.parallelizers.builtin.pipeline.spread import Service
from shardparity.parallelizers.builtin.pipeline.tape import Failure, Tape
from shardparity.parallelizers.builtin.wire import Wire
from shardparity.tensors.weights import laid_out_like, local

Gradients = Sequence[torch.Tensor | None]


@dataclass
class Leaves:
    """What a call is differentiated with respect to."""

    originals: dict[str, torch.Tensor] = field(default_factory=dict)
    stand_ins: dict[str, torch.Tensor] = field(default_factory=dict)
    common: set[str] = field(default_factory=set)
    """Those that other stages use too, so that the gradient is the sum of the stages'."""

    def add(self, name: str, tensor: torch.Tensor, common: bool) -> torch.Tensor:
        self.originals[name], self.stand_ins[name] = tensor, tensor.detach().requires_grad_()
        self.common |= {name} if common else set()
        return self.stand_ins[name]

    def take_gradients(self, wire: Wire, error: Exception | None) -> Gradients:
        """Collective. Raises on every stage if any had an `error`."""
        own = {name: _take_gradient(leaf) for name, leaf in self.stand_ins.items()}
        common = {name: local(own[name]) for name in self.common if own[name] is not None}
        reports = wire.exchange(Failure(wire.stage, error) if error else common)
        for failure in (report for report in reports if isinstance(report, Failure)):
            raise error or failure.noted()
        for name in self.common:
            if parts := [report[name] for report in reports if name in report]:
                own[name] = laid_out_like(self.stand_ins[name], functools.reduce(torch.Tensor.add_, parts))
        return list(own.values())

    def link(self, outputs: list[torch.Tensor], backward: Callable[[Gradients], Gradients]) -> list[torch.Tensor]:
        """`outputs`, as the results of one operation on the originals."""
        # A stage that holds no trainable weight still passes gradients on.
        anchor = torch.zeros((), requires_grad=True)
        return list(_Call.apply(backward, outputs, anchor, *self.originals.values()))


class Backward:
    """One rank's memory of one call. Every rank must take the backward pass, and the last stage's loss counts."""

    def __init__(self, wire: Wire, leaves: Leaves, service: Service, sites: list[Site], count: int) -> None:
        self._wire, self._leaves, self._service, self._sites, self._count = wire, leaves, service, sites, count
        self._received: dict[tuple[int, int], list[torch.Tensor]] = {}
        self._sent: dict[tuple[int, int], list[torch.Tensor]] = {}
        self._outputs: list[torch.Tensor] = []
        self._error: Exception | None = None

    def receive(self, stage: int, index: int, tape: Tape) -> None:
        self._received[stage, index] = tape.as_leaves()

    def send(self, stage: int, index: int, tape: Tape) -> None:
        self._sent[stage, index] = [tensor for tensor in tape.tensors if tensor.requires_grad]

    def link(self, tensors: list[torch.Tensor], differentiable: list[bool]) -> list[torch.Tensor]:
        """The output's tensors, as results of the one operation."""
        self._outputs = [tensor for tensor, wanted in zip(tensors, differentiable, strict=True) if wanted]
        linked = iter(self._leaves.link(self._outputs, self._run) if self._outputs else ())
        return [next(linked) if wanted else each.detach() for each, wanted in zip(tensors, differentiable, strict=True)]

    def _run(self, gradients: Gradients) -> Gradients:
        wire = self._wire
        if self._sites[-1].is_last:
            self._pass(self._outputs, gradients)
        self._service.until_answered(None)
        for site in reversed(self._sites):
            keys = [(site.stage, index) for index in range(self._count)]
            if not site.is_last:
                for key, arrived in zip(keys, wire.receive((wire.stage + 1) % wire.stages), strict=True):
                    self._pass(self._sent[key], arrived)
            if site.stage > 0:
                taken = [[_take_gradient(leaf) for leaf in self._received[key]] for key in keys]
                wire.send(taken, (wire.stage - 1) % wire.stages)
        return self._leaves.take_gradients(wire, self._error)

    def _pass(self, tensors: list[torch.Tensor], gradients: Gradients) -> None:
        """An exception waits until the end, so that no stage is left waiting."""
        try:
            if self._error is None:
                pass_back(tensors, gradients)
        except Exception as error:
            self._error = error


def pass_back(tensors: list[torch.Tensor], gradients: Gradients, **options: Any) -> None:
    pairs = [pair for pair in zip(tensors, gradients, strict=True) if pair[1] is not None]
    if pairs:
        torch.autograd.backward([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs], **options)


def _take_gradient(leaf: torch.Tensor) -> torch.Tensor | None:
    gradient, leaf.grad = leaf.grad, None
    return gradient


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[Gradients], Gradients], outputs: list[torch.Tensor], *_: Any) -> Any:
        ctx.run = run
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, None, *ctx.run(gradients)
