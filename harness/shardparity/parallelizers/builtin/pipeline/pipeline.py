"""Puts the pipeline in place of a model's `forward`."""

import inspect
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from shardparity.catalog.ends import EndLayer, Slot
from shardparity.core.errors import PlanError
from shardparity.core.plan import Plan
from shardparity.parallelizers.builtin import agreement
from shardparity.parallelizers.builtin.patching import (
    Forward,
    Undo,
    first_of,
    using_weights,
    with_first,
    wrap_method,
)
from shardparity.parallelizers.builtin.pipeline.allocation import allocate
from shardparity.parallelizers.builtin.pipeline.backward import Leaves
from shardparity.parallelizers.builtin.pipeline.layout import lay_out
from shardparity.parallelizers.builtin.pipeline.microbatches import Arguments
from shardparity.parallelizers.builtin.pipeline.placement import Placement
from shardparity.parallelizers.builtin.pipeline.relay import Relay
from shardparity.parallelizers.builtin.pipeline.replay import Site
from shardparity.parallelizers.builtin.pipeline.spread import MissingRowsError, Spread
from shardparity.parallelizers.builtin.pipeline.survey import take_survey
from shardparity.parallelizers.builtin.pipeline.units import find_units
from shardparity.parallelizers.builtin.wire import Wire


def require_enough_layers(model: nn.Module, stages: int) -> None:
    """Refuses a plan early, before anyone starts that many ranks."""
    if len(find_units(model).layers) >= stages:
        return
    try:
        # A layer that is called several times counts for each.
        layers = take_survey(model, None).layer_count
    except PlanError:
        layers = len(find_units(model).layers)
    allocate(layers, stages)


class Pipeline:
    """Made from the whole model. Other splits come between `place` and `install`, and act on this stage's weights."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        wire: Wire,
        device: torch.device,
        example_inputs: Mapping[str, Any] | None,
        slices_by_stage: Mapping[EndLayer, tuple[int, ...]],
    ) -> None:
        self._model, self._wire, self._device = model, wire, device
        # Only transformers promises that rows come first. torch's own layers may put the sequence there.
        self._microbatches = plan.microbatches or (plan.pp if isinstance(model, PreTrainedModel) else 1)
        self._units = find_units(model)
        survey = take_survey(model, example_inputs)
        counts = allocate(survey.layer_count, plan.pp, plan.layers_per_stage)
        spread = {id(slot.weight) for layer in slices_by_stage for slot in layer.axes}
        names = {name for name, weight in model.named_parameters() if id(weight) in spread}
        self._layout = lay_out(model, self._units, survey, counts, names)
        self._spread = Spread(slices_by_stage, wire)
        # The ids that the model has looked up of its own accord, such as a decoder's first.
        self._own_ids: set[int] = set()

    def place(self, undo: Undo) -> None:
        undo.callback(agreement.ConfigChanges(self._model).share, self._wire)
        self.placement = Placement(self._model, self._layout, self._wire, self._device)
        undo.callback(self.placement.gather)
        self._spread.narrow(undo)

    def install(self, undo: Undo) -> None:
        model, names = self._model, tuple(inspect.signature(self._model.forward).parameters)
        self._spread.install(undo)
        site = Site(self._wire.stage, self._device, self._units, self._layout, self.placement.stand_ins)
        self._relay = Relay(model.forward, site, self._wire, self._microbatches)
        undo.callback(wrap_method(model, lambda _: lambda *a, **k: self._forward(Arguments(a, k, names))))
        for name, module in self._units.modules.items():
            if not self._layout.can_run(name, self._wire.stage):
                undo.callback(wrap_method(module, self._refusing(name)))
        agreement.sample_alike(model, self._wire, self._device, undo)

    def _refusing(self, unit: str) -> Callable[[Forward], Forward]:
        def refuse(*_: Any, **__: Any) -> None:
            raise RuntimeError(f"{unit} is on another stage; call the whole model, or deparallelize() it first")

        return lambda _: refuse

    def _forward(self, call: Arguments) -> Any:
        agreement.require_same_call(call.named(), self._wire)
        differentiable = torch.is_grad_enabled()
        # Inference tensors keep no version, by which writes into a call's arguments are noticed.
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
            while True:
                try:
                    return self._attempt(call, Leaves() if differentiable else None)
                except MissingRowsError as missing:
                    self._own_ids.update(missing.ids)

    def _attempt(self, call: Arguments, leaves: Leaves | None) -> Any:
        fetched = self._spread.fetch(self._likely_ids(call)) if self._spread.rows else {}
        weights: dict[Slot, torch.Tensor] = {}
        if leaves is not None:
            call = _with_leaves(call, leaves)
            for layer, rows in fetched.items():
                rows.output = with_first(rows.output, leaves.add(layer.path, first_of(rows.output), common=True))
            for name, slots in self.placement.held.items():
                if slots[0].weight.requires_grad:
                    weights |= dict.fromkeys(slots, leaves.add(name, slots[0].weight, name in self._layout.copied))
        with using_weights(weights), self.placement.standing_in(), self._spread.serving(fetched) as service:
            return self._relay.run(call, self._model.training, service, leaves)

    def _likely_ids(self, call: Arguments) -> torch.Tensor:
        tensors = (leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, torch.Tensor))
        given = [tensor.flatten() for tensor in tensors if tensor.dtype in (torch.int64, torch.int32)]
        ids = [torch.tensor([0, *self._own_ids]), *given]
        distinct: torch.Tensor = torch.cat([each.to(self._device, torch.long) for each in ids]).unique()
        return distinct


def _with_leaves(call: Arguments, leaves: Leaves) -> Arguments:
    numbers = count()

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return leaves.add(f"argument {next(numbers)}", tensor, common=True).clone() if tensor.requires_grad else tensor

    def replace(value: Any) -> Any:
        """Other containers stay the caller's own, since the model may write into them."""
        wanted = any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(value))
        return tree_map_only(torch.Tensor, stand_in, value) if wanted else value

    kwargs = {name: replace(call.kwargs[name]) for name in sorted(call.kwargs)}
    return Arguments(tuple(map(replace, call.args)), {name: kwargs[name] for name in call.kwargs}, call.names)
