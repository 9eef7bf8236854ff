"""Puts the pipeline in place of a model's `forward`, and takes it out again."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from shardparity.core.errors import ParityWarning, PlanError, one_line
from shardparity.core.plan import Plan
from shardparity.parallelizers.builtin.pipeline import agreement, microbatches
from shardparity.parallelizers.builtin.pipeline.allocation import allocate
from shardparity.parallelizers.builtin.pipeline.effects import Snapshot
from shardparity.parallelizers.builtin.pipeline.layout import lay_out
from shardparity.parallelizers.builtin.pipeline.microbatches import Arguments, Axes, CannotJoinError
from shardparity.parallelizers.builtin.pipeline.placement import Placement
from shardparity.parallelizers.builtin.pipeline.replay import Replay, Site
from shardparity.parallelizers.builtin.pipeline.stage import TapeStage
from shardparity.parallelizers.builtin.pipeline.survey import take_survey
from shardparity.parallelizers.builtin.pipeline.tape import Failure, Tape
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
        self._plain_forward = model.forward
        self._stages: dict[int, TapeStage] = {}
        self._axes: dict[str, Axes] = {}
        """By kind of call. Every rank has the keys, and the last stage alone the axes."""
        self._indivisible: set[str] = set()

    @staticmethod
    def of(model: nn.Module) -> "Pipeline":
        pipeline: Pipeline = vars(model)[_ATTRIBUTE]
        return pipeline

    def install(self) -> None:
        names = tuple(inspect.signature(self._plain_forward).parameters)
        agreement.adopt_first_weights(self._model, self._wire)
        self._config_changes = agreement.ConfigChanges(self._model)
        self._placement = Placement(self._model, self._layout, self._wire, self._device)
        self._site = Site(self._wire.stage, self._device, self._units, self._layout, self._placement.stand_ins)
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

    def _forward(self, whole: Arguments) -> Any:
        agreement.require_same_call(whole, self._wire)
        # Inference tensors keep no version, by which writes into a call's arguments are noticed.
        with torch.inference_mode(False), torch.no_grad(), self._placement.standing_in():
            # In training mode, micro-batches would change batch statistics and disagree on LayerDrop.
            keep_whole = self._model.training or whole.kind in self._indivisible
            rows = microbatches.split_rows(whole.rows, 1 if keep_whole else self._microbatches)
            try:
                return self._pass(whole, rows)
            except CannotJoinError as error:
                reason = str(error)
            # If the arguments are at fault, and not the cutting, the error returns here.
            output = self._pass(whole, [slice(None)])
            self._indivisible.add(whole.kind)
            warnings.warn(f"ran the batch as one micro-batch: {reason}", ParityWarning, stacklevel=2)
            return output

    def _pass(self, whole: Arguments, rows: list[slice]) -> Any:
        wire, before = self._wire, Snapshot((whole.args, whole.kwargs))
        is_last, failures = wire.stage == wire.stages - 1, []
        sizes = [part.stop - part.start for part in rows] if len(rows) > 1 else []
        if len(set(sizes)) == 1 and whole.kind not in self._axes:
            # Equal micro-batches do not show which axes run along the rows, so once, add one of another size.
            sizes.append(1 if sizes[0] > 1 else 2)
        parts = [whole.select(part) for part in [*rows, slice(sizes[-1])][: len(sizes)]] if sizes else [whole]

        def work(index: int, received: Tape | Failure | None) -> Any:
            if isinstance(received, Failure):
                return received
            try:
                tape = received or Tape([], int(torch.randint(2**48, ())) if self._model.training else None)
                if is_last and not sizes:
                    return self._finish(tape, whole)
                return Replay(self._site, tape).advance(self._calling(parts[index]))
            except Exception as error:
                failures.append(Failure(wire.stage, error))
                return failures[-1]

        if len(parts) not in self._stages:
            self._stages[len(parts)] = TapeStage(wire, len(parts))
        made = self._stages[len(parts)].run(work)

        output: Any = None
        message: Any = None
        if is_last:
            try:
                output = self._conclude(made, sizes, len(rows), whole)
                message = output if isinstance(output, Failure) else before.record(output)
            except Exception as error:
                message = Failure(wire.stage, error)
        message = wire.broadcast(message, wire.stages - 1)

        if isinstance(message, Failure):
            before.restore()
            raise CannotJoinError(one_line(message.error)) if sizes else self._error_for(message, failures)
        if sizes:
            self._axes.setdefault(whole.kind, {})
        description, tensors = message
        return output if is_last else before.repeat(description, tensors, self._device)

    def _conclude(self, made: list[Any], sizes: list[int], count: int, whole: Arguments) -> Any:
        """The whole batch's output, from the first `count` of what the last stage made."""
        if failure := next((item for item in made if isinstance(item, Failure)), None):
            return failure
        if not sizes:
            return made[0]
        if len(set(sizes)) > 1:
            self._axes[whole.kind] = microbatches.find_axes(made, sizes)
        tape = microbatches.join(made[:count], sizes[:count], self._axes[whole.kind])
        return self._finish(tape, whole)

    def _finish(self, tape: Tape, whole: Arguments) -> Any:
        return Replay(self._site, tape).finish(self._calling(whole), (whole.args, whole.kwargs))

    def _calling(self, arguments: Arguments) -> Callable[[], Any]:
        return lambda: self._plain_forward(*arguments.args, **arguments.kwargs)

    def _error_for(self, failure: Failure, own: list[Failure]) -> Exception:
        if failure.stage == self._wire.stage:
            return own[0].error if own else failure.error
        failure.error.add_note(f"Raised on pipeline stage {failure.stage}.")
        return failure.error
