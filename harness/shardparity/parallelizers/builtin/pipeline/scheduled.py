"""A training pass: several micro-batches, each with its own loss, in the order of a schedule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardparity.parallelizers.builtin.pipeline.backward import Leaves, pass_back
from shardparity.parallelizers.builtin.pipeline.microbatches import Arguments
from shardparity.parallelizers.builtin.pipeline.order import Action
from shardparity.parallelizers.builtin.pipeline.replay import Replay, Site
from shardparity.parallelizers.builtin.pipeline.tape import Failure, Tape
from shardparity.parallelizers.builtin.wire import Mailbox, Wire
from shardparity.parallelizers.wrapping import Forward

Objective = Callable[[int, Any], torch.Tensor]
"""From a micro-batch's number and the model's output, to what is differentiated."""


class ScheduledPass:
    """Used once. After an exception the rank still sends all that is awaited, as failures."""

    def __init__(
        self, forward: Forward, sites: list[Site], wire: Wire, leaves: Leaves, calls: Sequence[Arguments]
    ) -> None:
        self._forward, self._wire, self._leaves, self._calls = forward, wire, leaves, calls
        self._sites, self._mail = {site.stage: site for site in sites}, Mailbox(wire)
        self._inputs: dict[tuple[int, int], list[torch.Tensor]] = {}
        self._outputs: dict[tuple[int, int], list[torch.Tensor]] = {}
        self._gradients: dict[tuple[int, int], Any] = {}
        self._error: Exception | None = None
        self._has_failed = False

    def run(self, order: Sequence[Action], objective: Objective) -> torch.Tensor:
        """Returns a scalar whose backward pass hands the weights their gradients."""
        seeds = torch.randint(2**48, (len(self._calls),)).tolist()
        for kind, stage, index in order:
            site = self._sites[stage]
            if kind == "forward":
                tape = self._mail.take(("tape", stage, index), stage - 1) if stage else Tape([], seeds[index])
                made = self._attempt(self._go_forward, site, index, tape, objective)
                if not site.is_last:
                    self._mail.post(("tape", stage + 1, index), made, stage + 1)
                continue
            with torch.autocast(site.device.type, enabled=False):
                if kind == "weight gradients":
                    self._attempt(self._to_weights, (stage, index))
                    continue
                key = ("gradients", stage, index)
                given = [torch.ones((), device=site.device)] if site.is_last else self._mail.take(key, stage + 1)
                made = self._attempt(self._go_back, (stage, index), given, kind == "backward")
            if stage:
                self._mail.post(("gradients", stage - 1, index), made, stage - 1)
        self._mail.wait()
        # Handed over and not kept, since autograd copies a gradient that anything else refers to.
        waiting = [self._leaves.take_gradients(self._wire, self._error)]
        return self._leaves.link([torch.zeros((), device=site.device)], lambda _: waiting.pop())[0]

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        self._has_failed |= any(isinstance(argument, Failure) for argument in arguments)
        try:
            if not self._has_failed:
                return action(*arguments)
        except Exception as error:
            self._error, self._has_failed = error, True
        return Failure(self._wire.stage, RuntimeError("an earlier part of the pass failed"))

    def _go_forward(self, site: Site, index: int, tape: Tape, objective: Objective) -> Tape | None:
        call, key = self._calls[index].copied(), (site.stage, index)
        self._inputs[key], replay = tape.as_leaves(), Replay(site, tape)
        if site.is_last:
            output = replay.finish(lambda: self._forward(*call.args, **call.kwargs), (call.args, call.kwargs))
            self._outputs[key] = [objective(index, output)]
            return None
        made = replay.advance(lambda: self._forward(*call.args, **call.kwargs))
        self._outputs[key] = [tensor for tensor in made.tensors if tensor.requires_grad]
        return made

    def _go_back(self, key: tuple[int, int], gradients: Any, to_weights_too: bool) -> list[torch.Tensor | None]:
        inputs = self._inputs.pop(key)
        if to_weights_too:
            pass_back(self._outputs.pop(key), gradients)
        else:
            self._gradients[key] = gradients
            if inputs:
                pass_back(self._outputs[key], gradients, inputs=inputs, retain_graph=True)
        return [leaf.grad for leaf in inputs]

    def _to_weights(self, key: tuple[int, int]) -> None:
        outputs, gradients = self._outputs.pop(key), self._gradients.pop(key)
        if weights := list(self._leaves.stand_ins.values()):
            pass_back(outputs, gradients, inputs=weights)
