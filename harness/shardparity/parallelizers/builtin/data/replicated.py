"""Averages the gradients of weights that every replica holds.

DistributedDataParallel would wrap the model, and takes neither DTensors nor a pipeline's stage.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.patching import Undo


def average_gradients(weights: Sequence[nn.Parameter], axes: Sequence[Ranks], undo: Undo) -> None:
    """At the end of each backward pass. What earlier passes left is equal on all replicas, and so stays as it is."""
    queued_in = None

    def queue(_: torch.Tensor) -> None:
        nonlocal queued_in
        if queued_in != (this_pass := torch._C._current_graph_task_id()):
            queued_in = this_pass
            _after_backward(lambda: _average(weights, axes))

    for weight in weights:
        if weight.is_floating_point():
            # A frozen weight takes no hook, and may be thawed later.
            trainable = weight.requires_grad
            undo.callback(weight.requires_grad_().register_post_accumulate_grad_hook(queue).remove)
            weight.requires_grad_(trainable)


def _after_backward(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


@torch.no_grad()
def _average(weights: Sequence[nn.Parameter], axes: Sequence[Ranks]) -> None:
    for ranks in axes:
        # A weight that only some replicas used, such as an expert, counts as zero on the others.
        used = ranks.reduce(torch.tensor([weight.grad is not None for weight in weights]).to(weights[0].device).int())
        for weight in (weight for weight, count in zip(weights, used.tolist(), strict=True) if count):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            own = weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad
            own.copy_(ranks.reduce(own / ranks.size))
