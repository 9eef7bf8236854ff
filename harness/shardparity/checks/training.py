"""Several optimizer steps take the split model where they take the unsplit one."""

import copy

from torch import nn

from shardparity.catalog.steadying import for_training
from shardparity.checks.learner import Learner, numbers
from shardparity.checks.microbatching import note_effect_of_cutting
from shardparity.checks.recomputation import observe_recomputation
from shardparity.checks.subject import Subject
from shardparity.compare.observation import Measured, Observation

NEEDS = ("parallelize",)


def observe(subject: Subject) -> Observation:
    training, seen = subject.settings.training, Observation(main="loss")
    if training.recompute:
        observe_recomputation(subject, copy.deepcopy(subject.model), seen)
    model = for_training(subject.model)
    note_effect_of_cutting(subject)
    # Each replica keeps batch statistics of its own, which the one unsplit model cannot.
    keeps_statistics = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
    learner = Learner(subject, model, mixed=True)

    losses, updates = zip(*(learner.step(number) for number in range(training.steps)), strict=True)
    learner.record_losses(seen, "loss", losses)
    seen.values["skipped steps"] = str([number for number, update in enumerate(updates) if update.skipped])
    seen.values["loss scales"] = str([float(update.loss_scale) for update in updates])
    seen.values["clipping norm"] = Measured(numbers([0 if update.skipped else update.norm for update in updates]))
    learner.record(seen, "update", learner.updates())
    state = learner.optimizer_state()
    for kind, values in state.items():
        learner.record(seen, kind, values)
    if not (keeps_statistics and subject.replicas > 1):
        with subject.running():
            evaluated = learner.trainer.evaluate(subject.microbatches(0, 2))
        learner.record_losses(seen, "evaluation loss", [evaluated])

    if all(update.skipped for update in updates):
        seen.doubt = "every step overflowed, so nothing was learned; lower training.loss_scale"
    elif training.zero in (1, 2) and not subject.is_reference:
        is_shared_out = len(learner.trainer.optimizer_state) < sum(
            w.requires_grad for w in learner.weights.held.values()
        )
        if not subject.on_any_rank(is_shared_out):
            seen.doubt = f"no sign of ZeRO stage {training.zero}: every replica keeps all of the optimizer's state"
    return seen
