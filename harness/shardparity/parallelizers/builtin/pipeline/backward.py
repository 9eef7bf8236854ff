"""Lets `loss.backward()` run through a pipelined call.

Within the call, weights and arguments are stood in for by leaves of their own. To the caller's autograd the whole
call is then one operation, so hooks, accumulation and other splits see an ordinary model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardparity.parallelizers.builtin.pipeline.spread import Service
from shardparity.parallelizers.builtin.pipeline.tape import Failure, Tape
from shardparity.parallelizers.builtin.wire import Wire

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


class Backward:
    """One stage's memory of one call. Every rank must take the backward pass, and the last stage's loss counts."""

    def __init__(self, wire: Wire, leaves: Leaves, service: Service, count: int) -> None:
        self._wire, self._leaves, self._service = wire, leaves, service
        self._received: list[list[torch.Tensor]] = [[] for _ in range(count)]
        self._sent: list[list[torch.Tensor]] = [[] for _ in range(count)]
        self._outputs: list[torch.Tensor] = []
        self._error: Exception | None = None

    def receive(self, index: int, tape: Tape) -> None:
        wanted = zip(tape.tensors, tape.differentiable, strict=True)
        self._received[index] = [tensor.requires_grad_() for tensor, differentiable in wanted if differentiable]

    def send(self, index: int, tape: Tape) -> None:
        self._sent[index] = [tensor for tensor in tape.tensors if tensor.requires_grad]

    def link(self, tensors: list[torch.Tensor], differentiable: list[bool]) -> list[torch.Tensor]:
        """The output's tensors, as results of the one operation."""
        self._outputs = [tensor for tensor, wanted in zip(tensors, differentiable, strict=True) if wanted]
        if not self._outputs:
            return [tensor.detach() for tensor in tensors]
        # A stage that holds no trainable weight still passes gradients on.
        anchor = torch.zeros((), requires_grad=True)
        linked = iter(_Call.apply(self._run, self._outputs, anchor, *self._leaves.originals.values()))
        return [next(linked) if wanted else each.detach() for each, wanted in zip(tensors, differentiable, strict=True)]

    def _run(self, gradients: Gradients) -> Gradients:
        wire, last = self._wire, self._wire.stages - 1
        if wire.stage == last:
            self._pass(self._outputs, gradients)
        self._service.until_answered(None)
        for sent, received in zip(self._sent, self._received, strict=True):
            if wire.stage < last:
                self._pass(sent, wire.receive(wire.stage + 1))
            if wire.stage > 0:
                wire.send([_take_gradient(leaf) for leaf in received], wire.stage - 1)
        return self._sum_over_stages()

    def _pass(self, tensors: list[torch.Tensor], gradients: Gradients) -> None:
        """An exception waits until the end, so that no stage is left waiting."""
        pairs = [pair for pair in zip(tensors, gradients, strict=True) if pair[1] is not None]
        try:
            if pairs and self._error is None:
                torch.autograd.backward([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs])
        except Exception as error:
            self._error = error

    def _sum_over_stages(self) -> Gradients:
        stand_ins = self._leaves.stand_ins
        own = {name: _take_gradient(leaf) for name, leaf in stand_ins.items()}
        common = {name: _local(own[name]) for name in self._leaves.common if own[name] is not None}
        reports = self._wire.exchange(Failure(self._wire.stage, self._error) if self._error else common)
        for failure in (report for report in reports if isinstance(report, Failure)):
            raise self._error or failure.noted()
        for name in self._leaves.common:
            if parts := [report[name] for report in reports if name in report]:
                own[name] = torch.zeros_like(stand_ins[name])
                _local(own[name]).copy_(sum(parts))
        return list(own.values())


def _take_gradient(leaf: torch.Tensor) -> torch.Tensor | None:
    gradient, leaf.grad = leaf.grad, None
    return gradient


def _local(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[Gradients], Gradients], outputs: list[torch.Tensor], *_: Any) -> Any:
        ctx.run = run
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, None, *ctx.run(gradients)
