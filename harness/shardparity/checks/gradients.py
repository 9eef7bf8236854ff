"""The loss and every weight's raw gradient, on every rank, are the unsplit model's."""

import inspect

from shardparity.catalog.steadying import routers
from shardparity.checks.learner import Learner
from shardparity.checks.preparation import prepare
from shardparity.checks.subject import Subject
from shardparity.compare.observation import Observation
from shardparity.core.spec import Task
from shardparity.inputs.derived import first_tokens, packed

_PASSES = 2


def observe(subject: Subject) -> Observation:
    model, seen = prepare(subject), Observation(main="loss")
    can_pack = subject.task is Task.CAUSAL_LM and "position_ids" in inspect.signature(model.forward).parameters
    # So few tokens leave some experts without any, and not the same ones on each replica.
    routes = subject.task is Task.CAUSAL_LM and bool(routers(model))
    learner, count = Learner(subject, model, mixed=False), subject.microbatches_a_pass
    # Raw gradients are whole on every replica, whatever is done with them later.
    learner.restart(subject.settings.training.model_copy(update={"zero": 0}))

    losses = [learner.backward(subject.microbatches(0, 1))]
    learner.record(seen, "gradient", learner.gradients(), is_later=False)
    subject.keep(seen)
    learner.clear_gradients()

    # Each pass has other lengths, and nothing is cleared between them.
    losses += [learner.backward(subject.microbatches(1 + number * count, count)) for number in range(_PASSES)]
    if can_pack and subject.settings.training.stage_inputs is None:
        texts = [packed(each) for each in subject.microbatches(0, 1)]
        losses += filter(None, [subject.optionally("train on packed texts", lambda: learner.backward(texts))])
    if routes and subject.settings.training.stage_inputs is None:
        few = [first_tokens(each) for each in subject.microbatches(0, 1)]
        losses += filter(None, [subject.optionally("train on two tokens", lambda: learner.backward(few))])
    learner.record(seen, "accumulated gradient", learner.gradients())
    learner.record_losses(seen, "loss", losses)
    return seen
