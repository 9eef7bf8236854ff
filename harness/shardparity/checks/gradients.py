"""The loss and every weight's raw gradient, on every rank, are the unsplit model's."""

import contextlib
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from shardparity.catalog.copying import copy_of
from shardparity.checks.learner import Learner
from shardparity.checks.preparation import freeze, prepare
from shardparity.checks.subject import Subject
from shardparity.compare.observation import Observation
from shardparity.core.calls import keyed
from shardparity.core.errors import UnavailableError, some_of
from shardparity.inputs.calls import Call
from shardparity.inputs.variations import DIFFERENTIABLE
from shardparity.parallelizers.training.results import Losses

_PASSES = 2
# A parallelizer's own trainer calls the model, once for each backward pass, and may send its inputs away.
_BY_OUR_TRAINER = {"two-forwards", "input-gradient"}


def observe(subject: Subject) -> Observation:
    model, seen = prepare(subject), Observation()
    if "trainer" in subject.methods:
        subject.calls = [call for call in subject.calls if _BY_OUR_TRAINER.isdisjoint(call.kinds)]
    eager = subject.eager_copy() if _calls(subject, "eager") else None
    frozen = None if subject.skips("frozen") else copy_of(model)
    used = _with_every_weight(subject, _learner(subject, model), seen)
    if eager is not None:
        _make(subject, eager, seen, used, _calls(subject, "eager"))
    if frozen is not None and freeze(frozen, with_embeddings=True):
        call = replace(subject.usual_call("padded rows, a layer frozen", "frozen"), batch=subject.stream[-1])
        _make(subject, frozen, seen, set(), [call, *_calls(subject, "frozen")])
    return seen


def _calls(subject: Subject, kind: str) -> list[Call]:
    return [call for call in subject.calls if kind in call.kinds]


def _with_every_weight(subject: Subject, learner: Learner, seen: Observation) -> set[str]:
    """Returns the weights that get a gradient."""
    losses, used, count = list[Losses](), set[str](), subject.microbatches_a_pass

    def first_pass(call: Call) -> None:
        losses.append(learner.backward(subject.microbatches(0, 1)))
        learner.record(seen, "gradient", gradients := learner.gradients(), is_later=False, call=call.words)
        used.update(name for name, gradient in gradients.items() if gradient is not None)

    def further_passes(call: Call) -> None:
        """Each has other lengths, and nothing is cleared between them."""
        learner.clear_gradients()
        losses.extend(learner.backward(subject.microbatches(1 + number * count, count)) for number in range(_PASSES))
        learner.record(seen, "accumulated gradient", learner.gradients(), call=call.words)
        learner.record_losses(seen, "loss", losses, call=call.words)
        seen.main = keyed("loss", call.words)

    subject.make(seen, subject.usual_call("padded rows"), first_pass)
    subject.make(seen, subject.usual_call("padded rows of other lengths"), further_passes)
    for call in (call for call in subject.calls if {"eager", "frozen"}.isdisjoint(call.kinds)):
        subject.optionally(seen, call, partial(_one_pass, subject, learner, seen, used))
    return used


def _make(subject: Subject, model: nn.Module, seen: Observation, used: set[str], calls: list[Call]) -> None:
    """On a further split."""
    subject.onlooker.before_call(calls[0])
    one_pass = partial(_one_pass, subject, _learner(subject, model), seen, used)
    for call in calls:
        subject.optionally(seen, call, one_pass)


def _learner(subject: Subject, model: nn.Module) -> Learner:
    learner = Learner(subject, model, mixed=False)
    # Raw gradients are whole on every replica, whatever is done with them later.
    learner.restart(subject.settings.training.model_copy(update={"zero": 0}))
    return learner


def _one_pass(subject: Subject, learner: Learner, seen: Observation, used: set[str], call: Call) -> None:
    """`used` are the weights that must get a gradient."""
    learner.clear_gradients()
    microbatches = subject.dealt([call.batch])
    names = sorted(microbatches[0].keys() & DIFFERENTIABLE) if "input-gradient" in call.kinds else []
    inputs = {name: microbatches[0][name].requires_grad_() for name in names}
    mode = learner.in_eval_mode() if "eval-mode" in call.kinds else contextlib.nullcontext()
    with mode, learner.calling_twice() if "two-forwards" in call.kinds else contextlib.nullcontext():
        losses = learner.backward(microbatches)
    gradients = learner.gradients()
    gradients |= {name: each.grad for name, each in inputs.items() if each.grad is not None}
    if subject.is_reference:
        # DDP refuses such a call, unless it is told to expect one.
        unused = sorted(name for name in used if gradients[name] is None)
        if unused and "unused-experts" not in call.kinds:
            raise UnavailableError(f"it leaves {some_of(unused)} unused")
        if not torch.tensor(losses.mean).isfinite():
            raise UnavailableError("its loss is not finite")
    # Expectations know these two calls' gradients by that name.
    kind = "accumulated gradient" if {"packed", "unused-experts"} & set(call.kinds) else "gradient"
    learner.record(seen, kind, gradients, is_later=False, call=call.words)
    if subject.is_reference and call.batch.rows < subject.replicas:
        losses = Losses(losses.mean, losses.microbatches * subject.replicas)
    learner.record_losses(seen, "loss", [losses], call=call.words)
