"""Puts the pipeline in place of a model's `forward`."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from shardparity.catalog.embedding_and_head import EndLayer, Slot
from shardparity.catalog.units import Units, find_units
from shardparity.config.plan import Plan
from shardparity.parallelizers.builtin import agreement
from shardparity.parallelizers.builtin.patching import Undo, first_of, using_attributes, using_weights, with_first
from shardparity.parallelizers.builtin.pipeline.backward import Leaves
from shardparity.parallelizers.builtin.pipeline.cache import StageCache
from shardparity.parallelizers.builtin.pipeline.layout import allocate, lay_out
from shardparity.parallelizers.builtin.pipeline.microbatches import Arguments
from shardparity.parallelizers.builtin.pipeline.order import order_of
from shardparity.parallelizers.builtin.pipeline.placement import Placement
from shardparity.parallelizers.builtin.pipeline.relay import Relay
from shardparity.parallelizers.builtin.pipeline.replay import Site
from shardparity.parallelizers.builtin.pipeline.scheduled import Objective, ScheduledPass
from shardparity.parallelizers.builtin.pipeline.spread import MissingRowsError, Spread
from shardparity.parallelizers.builtin.pipeline.survey import shared_survey, take_survey
from shardparity.parallelizers.builtin.wire import Wire
from shardparity.parallelizers.wrapping import Forward, around
from shardparity.system.errors import ParityWarning, PlanError
from shardparity.tensors.weights import Place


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
        survey = shared_survey(model, example_inputs, wire)
        if survey.draws and self._microbatches > 1:
            self._microbatches = 1
            warnings.warn(
                "ran the batch as one micro-batch: the model draws random numbers", ParityWarning, stacklevel=2
            )
        self._plan, self._functions, self._draws = plan, survey.functions, survey.draws
        counts = allocate(survey.layer_count, plan.pp * plan.stages_a_rank, plan.layers_per_stage)
        spread = {id(slot.weight): layer for layer in slices_by_stage for slot in layer.axes}
        names = {name: spread[id(weight)] for name, weight in model.named_parameters() if id(weight) in spread}
        self._layout = lay_out(model, self._units, survey, counts, plan.pp, set(names))
        self._spread = Spread(slices_by_stage, wire)
        own_rows = {name: self._spread.rows[layer][wire.stage] for name, layer in names.items()}
        self.places = {name: Place(name, 0, tuple(rows), names[name].rows) for name, rows in own_rows.items()}
        self._cache = StageCache()
        self._is_running = self._is_generating = False
        self._objective: Objective | None = None
        # The ids that the model has looked up of its own accord, such as a decoder's first.
        self._own_ids: set[int] = set()

    def place(self, undo: Undo) -> None:
        undo.callback(agreement.ConfigChanges(self._model).share, self._wire)
        self.placement = Placement(self._model, self._layout, self._wire, self._device)
        undo.callback(self.placement.gather)
        self._spread.narrow(undo)

    def install(self, undo: Undo) -> None:
        model, wire = self._model, self._wire
        self._spread.install(undo)
        shared = self._units, self._layout, self.placement.stand_ins, self._functions, self._cache, self._draws
        stages = range(wire.stage, self._layout.stages, wire.stages)
        self._sites = [Site(stage, self._device, *shared) for stage in stages]
        self._unsplit_forward = model.forward
        for module in _callable_parts(model, self._units):
            relay = Relay(module.forward, self._sites, wire, self._microbatches)
            names = tuple(inspect.signature(module.forward).parameters)
            undo.callback(around(module, partial(self._forward, relay, names)))
        for name, module in self._units.modules.items():
            if not self._layout.can_run(name, wire.stage):
                undo.callback(around(module, partial(_refuse, name)))
        if hasattr(model, "generate"):
            undo.callback(around(model, self._generate, "generate"))
        agreement.sample_alike(model, wire, self._device, undo)

    def run_schedule(self, microbatches: Sequence[Mapping[str, Any]], objective: Objective) -> None:
        """Adds the micro-batches' gradients to the weights'. Only the last stage is asked for the objective."""
        if self._spread.rows or (len(microbatches) == 1 and not self._plan.schedule):
            # Other stages must be idle to serve their slices of a projection, so each micro-batch goes through alone.
            for index, microbatch in enumerate(microbatches):
                objective(index, self._model(**microbatch)).backward()
            return
        # As one call of the model, so that the splits around the pipeline gather and average as they do for any.
        with using_attributes([(self, "_objective", objective)]):
            self._model(microbatches=[dict(microbatch) for microbatch in microbatches]).backward()

    def _generate(self, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with using_attributes([(self, "_is_generating", True)]):
            return generate(*args, **kwargs)

    def _forward(self, relay: Relay, names: tuple[str, ...], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return forward(*args, **kwargs)
        call, differentiable = Arguments(args, kwargs, names), torch.is_grad_enabled()
        agreement.require_same_call(call.named(), self._wire)
        # Inference tensors keep no version, by which writes into a call's arguments are noticed.
        running = using_attributes([(self, "_is_running", True)])
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable), running:
            if self._objective:
                return self._scheduled([Arguments((), each, ()) for each in kwargs["microbatches"]], self._objective)
            while True:
                try:
                    return self._attempt(relay, call, Leaves() if differentiable else None)
                except MissingRowsError as missing:
                    self._own_ids.update(missing.ids)

    def _scheduled(self, calls: list[Arguments], objective: Objective) -> torch.Tensor:
        wire, leaves = self._wire, Leaves()
        order = order_of(self._plan.schedule or "gpipe", wire.stage, wire.stages, self._layout.stages, len(calls))
        with using_weights(self._weight_leaves(leaves)), self.placement.standing_in():
            return ScheduledPass(self._unsplit_forward, self._sites, wire, leaves, calls).run(order, objective)

    def _attempt(self, relay: Relay, call: Arguments, leaves: Leaves | None) -> Any:
        fetched = self._spread.fetch(self._likely_ids(call)) if self._spread.rows else {}
        if leaves is not None:
            call = _with_leaves(call, leaves)
            for layer, rows in fetched.items():
                rows.output = with_first(rows.output, leaves.add(layer.path, first_of(rows.output), common=True))
        with (
            using_weights({} if leaves is None else self._weight_leaves(leaves)),
            self.placement.standing_in(),
            self._spread.serving(fetched) as service,
            self._cache.hidden((call.args, call.kwargs) if self._is_generating else ()) as has_own_cache,
        ):
            return relay.run(call, self._model.training, has_own_cache, service, leaves)

    def _weight_leaves(self, leaves: Leaves) -> dict[Slot, torch.Tensor]:
        weights: dict[Slot, torch.Tensor] = {}
        for name, slots in self.placement.held.items():
            if slots[0].weight.requires_grad:
                weights |= dict.fromkeys(slots, leaves.add(name, slots[0].weight, name in self._layout.copied))
        return weights

    def _likely_ids(self, call: Arguments) -> torch.Tensor:
        tensors = (leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, torch.Tensor))
        given = [tensor.flatten() for tensor in tensors if tensor.dtype in (torch.int64, torch.int32)]
        ids = [torch.tensor([0, *self._own_ids]), *given]
        distinct: torch.Tensor = torch.cat([each.to(self._device, torch.long) for each in ids]).unique()
        return distinct


def _callable_parts(model: nn.Module, units: Units) -> list[nn.Module]:
    """The model, and the models within it, such as the encoder that `generate` calls alone."""
    inside = {module for unit in units.modules.values() for module in unit.modules()}
    return [
        module
        for path, module in model.named_modules()
        if module not in inside and (not path or isinstance(module, PreTrainedModel) or path.endswith("encoder"))
    ]


def _refuse(unit: str, *_: Any, **__: Any) -> None:
    raise RuntimeError(f"{unit} is on another stage; call the whole model, or deparallelize() it first")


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
