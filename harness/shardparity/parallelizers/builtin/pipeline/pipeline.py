"""Puts the pipeline in place of a model's `forward`, and takes it out again."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from shardparity.core.errors import PlanError
from shardparity.core.plan import Plan
from shardparity.parallelizers.builtin.pipeline import agreement
from shardparity.parallelizers.builtin.pipeline.allocation import allocate
from shardparity.parallelizers.builtin.pipeline.layout import lay_out
from shardparity.parallelizers.builtin.pipeline.microbatches import Arguments
from shardparity.parallelizers.builtin.pipeline.placement import Placement
from shardparity.parallelizers.builtin.pipeline.relay import Relay
from shardparity.parallelizers.builtin.pipeline.replay import Site
from shardparity.parallelizers.builtin.pipeline.survey import take_survey
from shardparity.parallelizers.builtin.pipeline.units import Forward, find_units, wrap_method
from shardparity.parallelizers.builtin.pipeline.wire import Wire

_ATTRIBUTE = "_shardparity_pipeline"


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
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        group: dist.ProcessGroup,
        device: torch.device,
        example_inputs: Mapping[str, Any] | None,
    ) -> None:
        self._model, self._device = model, device
        # Only transformers promises that rows come first. torch's own layers may put the sequence there.
        self._microbatches = plan.microbatches or (plan.pp if isinstance(model, PreTrainedModel) else 1)
        self._wire = Wire(group, device)
        self._units = find_units(model)
        survey = take_survey(model, example_inputs)
        counts = allocate(survey.layer_count, plan.pp, plan.layers_per_stage)
        self._layout = lay_out(model, self._units, survey, counts)

    @staticmethod
    def of(model: nn.Module) -> "Pipeline":
        pipeline: Pipeline = vars(model)[_ATTRIBUTE]
        return pipeline

    def install(self) -> None:
        names = tuple(inspect.signature(self._model.forward).parameters)
        agreement.adopt_first_weights(self._model, self._wire)
        self._config_changes = agreement.ConfigChanges(self._model)
        self._placement = Placement(self._model, self._layout, self._wire, self._device)
        site = Site(self._wire.stage, self._device, self._units, self._layout, self._placement.stand_ins)
        self._relay = Relay(self._model.forward, site, self._wire, self._microbatches)
        self._undo = [wrap_method(self._model, lambda _: lambda *a, **k: self._forward(Arguments(a, k, names)))]
        for name, module in self._units.modules.items():
            if not self._layout.can_run(name, self._wire.stage):
                self._undo.append(wrap_method(module, self._refusing(name)))
        if hasattr(self._model, "generate"):
            self._undo.append(wrap_method(self._model, agreement.same_draws(self._wire, self._device), "generate"))
        vars(self._model)[_ATTRIBUTE] = self

    def uninstall(self) -> None:
        self._placement.gather()
        self._config_changes.share(self._wire)
        for undo in self._undo:
            undo()
        del vars(self._model)[_ATTRIBUTE]

    def _refusing(self, unit: str) -> Callable[[Forward], Forward]:
        def refuse(*_: Any, **__: Any) -> None:
            raise RuntimeError(f"{unit} is on another stage; call the whole model, or deparallelize() it first")

        return lambda _: refuse

    def _forward(self, call: Arguments) -> Any:
        agreement.require_same_call(call, self._wire)
        # Inference tensors keep no version, by which writes into a call's arguments are noticed.
        with torch.inference_mode(False), torch.no_grad(), self._placement.standing_in():
            return self._relay.run(call, self._model.training)
