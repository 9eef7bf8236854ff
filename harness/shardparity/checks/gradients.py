"""The loss and every weight's raw gradient, on every rank, are the unsplit model's."""

import inspect

from torch import nn

from shardparity.catalog.steadying import for_training
from shardparity.catalog.units import find_units
from shardparity.checks.learner import Learner
from shardparity.checks.microbatching import note_effect_of_cutting
from shardparity.checks.subject import Subject
from shardparity.compare.observation import Observation
from shardparity.core.spec import Task
from shardparity.inputs.derived import packed

NEEDS = ("parallelize",)
_PASSES = 2


def observe(subject: Subject) -> Observation:
    model, seen = for_training(subject.model), Observation(main="loss")
    _freeze_a_layer(model)
    note_effect_of_cutting(subject)
    can_pack = subject.task is Task.CAUSAL_LM and "position_ids" in inspect.signature(model.forward).parameters
    learner, count = Learner(subject, model, mixed=False), subject.microbatches_a_pass
    # Raw gradients are whole on every replica, whatever is done with them later.
    learner.restart(subject.settings.training.model_copy(update={"zero": 0}))

    losses = [learner.backward(subject.microbatches(0, 1))]
    learner.record(seen, "gradient", learner.gradients())
    learner.clear_gradients()

    # Each pass has other lengths, and nothing is cleared between them.
    losses += [learner.backward(subject.microbatches(1 + number * count, count)) for number in range(_PASSES)]
    if can_pack:
        texts = [packed(each) for each in subject.microbatches(0, 1)]
        losses += filter(None, [subject.optionally("train on packed texts", lambda: learner.backward(texts))])
    learner.record(seen, "accumulated gradient", learner.gradients())
    learner.record_losses(seen, "loss", losses)
    return seen


def _freeze_a_layer(model: nn.Module) -> None:
    """One that gradients must still pass through."""
    layers = find_units(model).layer_modules
    if len(layers) > 1:
        layers[len(layers) // 2].requires_grad_(False)
