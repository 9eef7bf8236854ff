"""Several optimizer steps take the split model where they take the unsplit one."""

from functools import partial

import torch
from torch import nn

from shardparity.catalog.copying import copy_of
from shardparity.catalog.steadying import batch_norms
from shardparity.checks.buffers import Buffers
from shardparity.checks.learner import Learner, numbers
from shardparity.checks.preparation import freeze, prepare
from shardparity.checks.recomputation import observe_recomputation
from shardparity.checks.subject import Subject
from shardparity.compare.observation import Measured, Observation
from shardparity.inputs.calls import Call


def observe(subject: Subject) -> Observation:
    training, seen = subject.settings.training, Observation(main="loss")
    if training.recompute:
        observe_recomputation(subject, copy_of(subject.model), seen)
    model = prepare(subject)
    second, buffers = None if subject.skips("frozen") else copy_of(model), Buffers(model)
    # Each replica keeps batch statistics of its own, which the one unsplit model cannot.
    evaluates = not (batch_norms(model) and subject.replicas > 1)
    learner = Learner(subject, model, mixed=True)
    if evaluates and not (subject.is_reference or subject.skips("mode-switch")):
        # Whatever the twin keeps from this for inference is stale after the steps.
        with subject.running():
            learner.trainer.evaluate(subject.microbatches(0, 1))

    losses, updates = zip(*(learner.step(number) for number in range(training.steps)), strict=True)
    learner.record_losses(seen, "loss", losses)
    seen.values["skipped steps"] = str([number for number, update in enumerate(updates) if update.skipped])
    seen.values["loss scales"] = str([float(update.loss_scale) for update in updates])
    norms = numbers([0 if update.skipped else update.norm for update in updates])
    seen.values["clipping norm"] = Measured(norms, by_step=True)
    learner.record(seen, "update", learner.updates())
    state = learner.optimizer_state()
    for kind, values in state.items():
        learner.record(seen, kind, values)
    buffers.record(subject, learner, seen)
    subject.keep(seen)
    if evaluates:
        with subject.running():
            evaluated = learner.trainer.evaluate(subject.microbatches(0, 2))
        learner.record_losses(seen, "evaluation loss", [evaluated], is_later=True)
        subject.keep(seen)

    if all(update.skipped for update in updates):
        seen.doubt = "every step overflowed, so nothing was learned; lower training.loss_scale"
    elif not subject.is_reference:
        seen.doubt = seen.doubt or _option_without_a_trace(subject, learner)
    del learner
    if second is not None and freeze(second):
        subject.optionally(
            seen, subject.usual_call("a layer frozen", "frozen"), partial(_one_step, subject, second, seen)
        )
    return seen


def _one_step(subject: Subject, model: nn.Module, seen: Observation, call: Call) -> None:
    learner = Learner(subject, model, mixed=True)
    learner.backward(subject.microbatches(0, 1))
    skips = {"skip": subject.script.get("skips the frozen step", False)} if subject.is_reference else {}
    subject.script.setdefault("skips the frozen step", learner.trainer.update(**skips).skipped)
    learner.record(seen, "update", learner.updates(), call=call.words)


def _option_without_a_trace(subject: Subject, learner: Learner) -> str | None:
    zero, trainable = subject.settings.training.zero, sum(w.requires_grad for w in learner.weights.held.values())
    if subject.dtype != torch.float32 and not subject.on_any_rank(subject.dtype in learner.dtypes_computed):
        return f"no sign of mixed precision: no module's output was in {subject.settings.dtype}"
    if zero in (1, 2) and not subject.on_any_rank(len(learner.trainer.optimizer_state) < trainable):
        return f"no sign of ZeRO stage {zero}: every replica keeps all of the optimizer's state"
    if zero == 2 and not subject.on_any_rank(learner.gradients_kept <= len(learner.trainer.optimizer_state)):
        return "no sign of ZeRO stage 2: replicas keep gradients for weights whose state is another's"
    return None
