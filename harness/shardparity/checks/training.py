"""Several optimizer steps take the split model where they take the unsplit one."""

from functools import partial

import torch
from torch import nn

from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import batch_norms
from shardparity.catalog.units import freeze
from shardparity.compare.observation import Measured, Observation
from shardparity.inputs.calls import Call
from shardparity.subjects.buffers import Buffers
from shardparity.subjects.recomputation import observe_recomputation
from shardparity.subjects.subject import Subject
from shardparity.subjects.training_run import TrainingRun, numbers


def observe(subject: Subject) -> Observation:
    training, seen = subject.settings.training, Observation(main="loss")
    if training.recompute:
        observe_recomputation(subject, copy_of(subject.model), seen)
    model = subject.for_training()
    second, buffers = None if subject.calls.skips("frozen") else copy_of(model), Buffers(model)
    # Each replica keeps batch statistics of its own, which the one unsplit model cannot.
    evaluates = not (batch_norms(model) and subject.ranks.replicas > 1)
    run = TrainingRun(subject, model, mixed=True)
    if evaluates and not subject.calls.skips("mode-switch"):
        run.warm_up()

    losses, updates = zip(*(run.step(number) for number in range(training.steps)), strict=True)
    run.record_losses(seen, "loss", losses)
    seen.values["skipped steps"] = str([number for number, update in enumerate(updates) if update.skipped])
    seen.values["loss scales"] = str([float(update.loss_scale) for update in updates])
    norms = numbers([0 if update.skipped else update.norm for update in updates])
    seen.values["clipping norm"] = Measured(norms, by_step=True)
    run.record(seen, "update", run.updates())
    state = run.optimizer_state()
    for kind, values in state.items():
        run.record(seen, kind, values)
    buffers.record(subject, run, seen)
    subject.calls.keep(seen)
    if evaluates:
        run.record_losses(seen, "evaluation loss", [run.evaluate(2)], is_later=True)
        subject.calls.keep(seen)

    if all(update.skipped for update in updates):
        seen.inconclusive_reason = "every step overflowed, so nothing was learned; lower training.loss_scale"
    else:
        seen.inconclusive_reason = seen.inconclusive_reason or _option_without_a_trace(subject, run)
    del run
    if second is not None and freeze(second):
        subject.calls.optionally(
            seen, subject.usual_call("a layer frozen", "frozen"), partial(_one_step, subject, second, seen)
        )
    return seen


def _one_step(subject: Subject, model: nn.Module, seen: Observation, call: Call) -> None:
    run = TrainingRun(subject, model, mixed=True)
    run.backward(subject.microbatches(0, 1))
    run.trainer.update()
    run.record(seen, "update", run.updates(), call=call.words)


def _option_without_a_trace(subject: Subject, run: TrainingRun) -> str | None:
    zero, trainable = subject.settings.training.zero, sum(w.requires_grad for w in run.weights.held.values())
    if subject.dtype != torch.float32 and not subject.ranks.any(subject.dtype in run.dtypes_computed):
        return f"no sign of mixed precision: no module's output was in {subject.settings.dtype}"
    if zero in (1, 2) and not subject.ranks.any(len(run.trainer.optimizer_state) < trainable):
        return f"no sign of ZeRO stage {zero}: every replica keeps all of the optimizer's state"
    if zero == 2 and not subject.ranks.any(run.gradients_kept <= len(run.trainer.optimizer_state)):
        return "no sign of ZeRO stage 2: replicas keep gradients for weights whose state is another's"
    return None
