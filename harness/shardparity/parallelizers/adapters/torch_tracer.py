"""`torch.distributed.pipelining.pipeline`, which traces a model and cuts the graph, under its GPipe schedule."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from shardparity.catalog.units import find_units
from shardparity.config.plan import Plan
from shardparity.parallelizers.protocol import Context
from shardparity.parallelizers.training.trainer import Trainer


class TorchTracer:
    unsupported_checks: ClassVar = {"generate": "a traced pipeline answers on its last stage alone, and has no cache"}
    rows_multiple = 1

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        if set(plan.degrees) != {"pp"} or plan.options:
            return "the tracer makes a pipeline with evenly dealt layers, and no other split"
        return "the model has fewer layers than stages" if len(find_units(model).layers) < plan.pp else None

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        traced = _Traced(model, context)
        own = set(traced.stage_for(dict(context.example_inputs or {}))[0].submod.parameters())
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                module._parameters[name] = weight if weight in own else None
        vars(model).update(forward=traced.forward, traced=traced)
        return model

    def trainer(self, model: Any, context: Context, **settings: Any) -> Trainer:
        return Trainer(model, context, schedule=model.traced.backward, **settings)


class _Traced:
    """A trace fixes the shapes and the mode, so each kind of call gets its own, from a copy that shares the weights."""

    def __init__(self, model: nn.Module, context: Context) -> None:
        self._model, self._context, self._stages = model, context, dict[str, Any]()
        self._whole = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
        units, stages = find_units(model), context.plan.pp
        layers = [name for name in units.modules if name in units.layers]
        self._cuts = {layers[len(layers) * stage // stages]: SplitPoint.BEGINNING for stage in range(1, stages)}

    def stage_for(self, inputs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """This rank's stage, the structure that the trace flattens the output from, and the tensors that it takes."""
        # The schedule cuts each tensor along its rows, so one that has none is traced as a constant.
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.ndim}
        caching = {"use_cache": False} if hasattr(getattr(self._whole, "config", None), "use_cache") else {}
        fixed = caching | {name: value for name, value in inputs.items() if name not in tensors}
        shapes = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
        key = f"{self._model.training} {torch.is_grad_enabled()} {fixed} {shapes}"
        if key not in self._stages:
            whole = copy.deepcopy(self._whole, {id(each): each for each in self._whole.parameters()})
            with torch.no_grad(), torch.random.fork_rng():
                _, structure = tree_flatten(whole.train(self._model.training)(**tensors, **fixed))
            for buffer, original in zip(whole.buffers(), self._whole.buffers(), strict=True):
                buffer.data = original.data
            vars(whole)["forward"] = _with(whole.forward, fixed)
            pipe = pipeline(whole, (), tensors, split_spec=self._cuts)
            mesh: Any = self._context.mesh
            built = pipe.build_stage(mesh.get_local_rank(), self._context.device, mesh.get_group())
            # A stage sends its outputs as they are, and a mask that was expanded cannot be sent.
            built.submod.register_forward_hook(lambda _, __, out: tree_map_only(Tensor, Tensor.contiguous, out))
            self._stages[key] = built, structure
        stage, structure = self._stages[key]
        taken = inspect.signature(stage.submod.forward).parameters
        return stage, structure, {name: tensor for name, tensor in tensors.items() if name in taken}

    def forward(self, *first: Any, **inputs: Any) -> Any:
        names = inspect.signature(self._whole.forward).parameters
        stage, structure, tensors = self.stage_for(dict(zip(names, first, strict=False)) | inputs)
        outputs: list[Any] = []
        # The schedule joins outputs along their rows, which a loss does not have.
        with stage.submod.register_forward_hook(lambda _, args, output: outputs.append(output)):
            ScheduleGPipe(stage, 1).step(**tensors, return_outputs=False)
        return tree_unflatten(tree_leaves(outputs), structure) if stage.is_last else None

    def backward(self, microbatches: Sequence[Any], objective: Callable[[int, Any], Tensor]) -> None:
        for index, microbatch in enumerate(microbatches):
            stage, structure, tensors = self.stage_for(dict(microbatch))

            def loss(output: Any, _: Any, index: int = index, structure: Any = structure) -> Tensor:
                return objective(index, tree_unflatten(tree_leaves(output), structure))

            schedule = ScheduleGPipe(stage, 1, loss_fn=loss, scale_grads=False)
            schedule.step(**tensors, target=torch.zeros(1), return_outputs=False)


def _with(forward: Callable[..., Any], fixed: dict[str, Any]) -> Callable[..., Any]:
    """Only the first stage can be given arguments. It hands copies on to the stages that read them."""
    return lambda **tensors: forward(**{name: tensor.clone() for name, tensor in tensors.items()}, **fixed)
