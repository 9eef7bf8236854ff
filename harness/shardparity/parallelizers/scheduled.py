"""A parallelizer from the user's own stages and their `torch.distributed.pipelining` schedule."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from shardparity.config.plan import Plan
from shardparity.parallelizers.protocol import Context
from shardparity.parallelizers.training.microbatches import Microbatch
from shardparity.parallelizers.training.trainer import Trainer
from shardparity.system.errors import UsageError
from shardparity.tensors.shape_inference import is_inferring_shapes

Objective = Callable[[int, Any], Tensor]


class Scheduled:
    """A parallelizer that is made of your own pipeline stages and their `torch.distributed.pipelining` schedule.

    `cut(model, mesh)` returns this rank's stage, or a list of stages. The first input goes to the first stage, and any
    others go to every stage by name. The last stage returns what the unsplit model does.

    `schedule(stage, mesh, n_microbatches, loss_fn)` is given what `cut` returned, and returns a new schedule for each
    pass. `loss_fn` is a mean over one micro-batch, so the schedule must average them, as torch's do by default.

    ```python
    def schedule(stage, mesh, n_microbatches, loss_fn):
        group = mesh.get_group("pp")
        wrapped = PipelineStage(stage, group.rank(), group.size(), device, group=group)
        return Schedule1F1B(wrapped, n_microbatches, loss_fn)


    pipeline = shardparity.Scheduled(cut, schedule)  # --pp 2 --parallelizer my_module:pipeline
    ```

    The rows of every call are a multiple of `--microbatches`, and the micro-batches of a pass are equally long. That
    also holds for any parallelizer whose module imports one of torch's schedules, or that has a `rows_multiple`.

    A schedule makes a trial call to infer shapes. Here that call is kept from changing buffers. In your own script it
    does change batch statistics, unless the stage is given `input_args`.
    """

    unsupported_checks: ClassVar = {"generate": "a schedule answers on its last stage alone, and has no cache"}

    def __init__(self, cut: Callable[..., Any], schedule: Callable[..., Any]) -> None:
        self.function, self._schedule = cut, schedule

    def rows_multiple(self, plan: Plan) -> int:
        return plan.microbatches_a_pass

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        return None if plan.pp > 1 else "a schedule is for a pipeline; add --pp 2"

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        stages = self.function(model, context.mesh, **context.options)

        def schedule(count: int, loss: Callable[..., Tensor]) -> Any:
            return self._schedule(stages, context.mesh, count, loss)

        return _Pipeline(stages if isinstance(stages, list | tuple) else [stages], schedule, context).train(
            model.training
        )

    def trainer(self, model: Any, context: Context, **settings: Any) -> Trainer:
        return Trainer(model, context, schedule=model.backward, **settings)


class _Pipeline(nn.Module):
    def __init__(self, stages: Sequence[nn.Module], schedule: Callable[..., Any], context: Context) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self._schedule, self._count, self._device = schedule, context.plan.microbatches_a_pass, context.device
        self._names = list(context.example_inputs or ())

    def forward(self, *first: Any, **inputs: Any) -> Any:
        outputs: dict[int, Any] = {}

        def keep(index: int, output: Any) -> Tensor:
            outputs[index] = output
            return torch.zeros((), device=self._device)

        self._run("eval", dict(zip(self._names, first, strict=False)) | inputs, keep, self._count)
        return tree_map(_joined, *(outputs[index] for index in sorted(outputs))) if outputs else None

    def backward(self, microbatches: Sequence[Microbatch], objective: Objective) -> None:
        """A schedule has a fixed number of micro-batches. Fewer are repeated, and the repeats weigh nothing."""
        owners = [index % len(microbatches) for index in range(self._count)]
        if len({str([getattr(leaf, "shape", None) for leaf in tree_leaves(each)]) for each in microbatches}) > 1:
            raise UsageError("a schedule needs micro-batches of one shape; add --training pad=right")
        batch = tree_map(_stacked, *(dict(microbatches[owner]) for owner in owners))

        def loss(index: int, output: Any) -> Tensor:
            if index < len(microbatches):
                return objective(index, output) * self._count
            floats = (each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad)
            return torch.stack([each.sum() * 0 for each in floats]).sum()

        # torch's schedules divide all that a weight's gradient holds, and so what earlier passes left there too.
        earlier = {weight: weight.grad for weight in self.parameters() if weight.grad is not None}
        self.zero_grad()
        self._run("step", batch, loss, len(microbatches))
        for weight, gradient in earlier.items():
            weight.grad = gradient if weight.grad is None else gradient + weight.grad

    def _run(self, method: str, arguments: Mapping[str, Any], loss: Objective, real: int) -> None:
        """The first argument goes to the first stage. Every stage gets the others, by name."""
        (_, first), *others = arguments.items()
        schedule = self._schedule(self._count, lambda output, number: loss(int(number), output))
        numbers = torch.arange(self._count, device=self._device)
        with contextlib.ExitStack() as stack:
            for stage in self.stages:
                stack.enter_context(_keeping_buffers(stage, real))
            getattr(schedule, method)(first, target=numbers, return_outputs=False, **dict(others))


@contextlib.contextmanager
def _keeping_buffers(stage: nn.Module, calls: int) -> Iterator[None]:
    """Only that many calls leave a trace: no repeat, nor the one that infers shapes, which a script makes but once."""
    kept: dict[Tensor, Tensor] = {}
    numbers = itertools.count()

    def before(*_: Any) -> None:
        restore()
        if is_inferring_shapes() or next(numbers) >= calls:
            kept.update({each: each.clone() for each in stage.buffers()})

    def restore() -> None:
        while kept:
            buffer, values = kept.popitem()
            buffer.data.copy_(values)

    with stage.register_forward_pre_hook(before):
        yield
    restore()


def _stacked(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].ndim else parts[0]


def _joined(*parts: Any) -> Any:
    """A loss is the mean of the micro-batches' own."""
    return torch.stack(parts).mean() if isinstance(parts[0], Tensor) and not parts[0].ndim else _stacked(*parts)
