"""Lays the splits of a plan over one another, and takes them off in the opposite order."""

from functools import cached_property
from typing import NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardparity.catalog.embedding_and_head import EndLayer, find_ends
from shardparity.config.plan import AXES, REPLICA_AXES, Plan
from shardparity.parallelizers.builtin import agreement, serialized
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.data.replicated import average_gradients
from shardparity.parallelizers.builtin.data.sharded import layers_that_run_their_hooks, shard_fully
from shardparity.parallelizers.builtin.experts import ExpertSplit
from shardparity.parallelizers.builtin.patching import Undo
from shardparity.parallelizers.builtin.pipeline.pipeline import Pipeline, require_enough_layers
from shardparity.parallelizers.builtin.pipeline.spread import reason_not_to_spread, slices_by_stage
from shardparity.parallelizers.builtin.tensor.tensor import TensorSplit
from shardparity.parallelizers.builtin.wire import Wire
from shardparity.parallelizers.protocol import Context
from shardparity.parallelizers.training.trainer import Schedule
from shardparity.system.errors import UsageError
from shardparity.tensors.weights import Place


class Composition:
    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._ends = find_ends(model)
        self._spread = slices_by_stage(self._ends, plan)
        self._pipeline: Pipeline | None = None
        self._undo = Undo()

    @cached_property
    def _tensor(self) -> TensorSplit:
        return TensorSplit(self._model, self._ends, [bank.module for bank in self._experts.banks if self._plan.ep > 1])

    @cached_property
    def _experts(self) -> ExpertSplit:
        return ExpertSplit(self._model)

    def reason_to_decline(self) -> str | None:
        plan = self._plan
        if others := plan.further_axes:
            return f"the built-in parallelizer splits along {', '.join(AXES)}, and not {', '.join(others)}"
        if plan.pp > 1:
            require_enough_layers(self._model, plan.pp * plan.stages_a_rank)
        reason = self._tensor.reason_to_decline(plan.tp) if plan.tp > 1 else None
        reason = reason or (self._experts.reason_to_decline(plan.ep) if plan.ep > 1 else None)
        return reason or serialized.reason_not_to_slice(self._ends, plan) or reason_not_to_spread(self._spread)

    def install(self, context: Context) -> None:
        model, plan, mesh, device = self._model, self._plan, context.mesh, context.device
        wires = {axis: Wire(mesh.get_group(axis), device) for axis in plan.degrees} if mesh is not None else {}
        if plan.pp > 1:
            self._pipeline = Pipeline(model, plan, wires["pp"], device, context.example_inputs, self._spread)
        for wire in wires.values():
            agreement.adopt_first_weights(model, wire)
        serialized.note_missing_ends(self._ends, plan)
        layers = layers_that_run_their_hooks(model) if plan.fsdp > 1 else []

        with Undo() as undo:
            undo.callback(_move, model, next(model.parameters()).device)
            if self._pipeline:
                self._pipeline.place(undo)
            for layer in self._ends.layers:
                serialized.serialize(layer, self._slices_here(layer, wires), undo)
            if mesh is not None and plan.tp > 1:
                self._tensor.install(mesh["tp"], undo)
            if mesh is not None and plan.ep > 1:
                self._experts.install(mesh["ep"], undo)
            _move(model, device)
            if self._pipeline:
                self._pipeline.install(undo)
            for axis in (axis for axis in ("tp", "ep") if axis in wires):
                agreement.act_as_one(model, wires[axis], device, undo)
            if mesh is not None and plan.replicas > 1:
                self._replicate(mesh, [] if self._pipeline else layers, undo)
            if self._pipeline:
                self._pipeline.placement.note_copies()
            self._undo = undo.pop_all()

    def __deepcopy__(self, _: object) -> NoReturn:
        """The copy's layers would go on computing with the original's weights."""
        raise UsageError("a split model cannot be copied or pickled; call deparallelize() first")

    __reduce_ex__ = __deepcopy__

    def places(self) -> dict[str, Place]:
        return self._pipeline.places if self._pipeline else {}

    def schedule(self) -> Schedule | None:
        return self._pipeline.run_schedule if self._pipeline else None

    def uninstall(self) -> None:
        if self._pipeline:
            self._pipeline.placement.settle_copies()
        self._undo.close()

    def _slices_here(self, layer: EndLayer, wires: dict[str, Wire]) -> int:
        counts = self._plan.slices_per_stage(layer.end)
        return counts[wires["pp"].stage] if counts and layer in self._spread else self._plan.slices(layer.end)

    def _replicate(self, mesh: DeviceMesh, layers: list[nn.Module], undo: Undo) -> None:
        """A stage is gathered once a call, and not by layer, since replicas may differ in their micro-batches."""
        if self._plan.fsdp > 1:
            axes = tuple(axis for axis in REPLICA_AXES if axis in self._plan.degrees)
            shard_fully(self._model, layers, mesh[axes], undo)
        else:
            average_gradients(list(self._model.parameters()), [Ranks(mesh.get_group("dp"))], undo)


def _move(model: nn.Module, device: torch.device) -> None:
    """Like `model.to`, which would replace a DTensor and so cut its ties."""
    for weight in model.parameters():
        if not isinstance(weight, DTensor) and weight.device != device:
            weight.data = weight.data.to(device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = buffer.to(device)
