"""Several optimizer steps take the split model where they take the unsplit one."""

import torch
from torch import nn

from shardparity.catalog.copying import copy_of
from shardparity.checks.learner import Learner, numbers
from shardparity.checks.preparation import prepare
from shardparity.checks.recomputation import observe_recomputation
from shardparity.checks.subject import Subject
from shardparity.compare.observation import Measured, Observation


def observe(subject: Subject) -> Observation:
    training, seen = subject.settings.training, Observation(main="loss")
    if training.recompute:
        observe_recomputation(subject, copy_of(subject.model), seen)
    model = prepare(subject)
    # Each replica keeps batch statistics of its own, which the one unsplit model cannot.
    keeps_statistics = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
    learner = Learner(subject, model, mixed=True)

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
    subject.keep(seen)
    if not (keeps_statistics and subject.replicas > 1):
        with subject.running():
            evaluated = learner.trainer.evaluate(subject.microbatches(0, 2))
        learner.record_losses(seen, "evaluation loss", [evaluated], is_later=True)

    if all(update.skipped for update in updates):
        seen.doubt = "every step overflowed, so nothing was learned; lower training.loss_scale"
    elif not subject.is_reference:
        seen.doubt = seen.doubt or _option_without_a_trace(subject, learner)
    return seen


def _option_without_a_trace(subject: Subject, learner: Learner) -> str | None:
    zero, trainable = subject.settings.training.zero, sum(w.requires_grad for w in learner.weights.held.values())
    if subject.dtype != torch.float32 and not subject.on_any_rank(subject.dtype in learner.dtypes_computed):
        return f"no sign of mixed precision: no module's output was in {subject.settings.dtype}"
    if zero in (1, 2) and not subject.on_any_rank(len(learner.trainer.optimizer_state) < trainable):
        return f"no sign of ZeRO stage {zero}: every replica keeps all of the optimizer's state"
    if zero == 2 and not subject.on_any_rank(learner.gradients_kept <= len(learner.trainer.optimizer_state)):
        return "no sign of ZeRO stage 2: replicas keep gradients for weights whose state is another's"
    return None
