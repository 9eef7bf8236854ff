"""The loss and every weight's raw gradient, on every rank, are the unsplit model's."""

import contextlib
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from shardparity.catalog.copying import copy_of
from shardparity.catalog.units import freeze
from shardparity.compare.observation import Observation
from shardparity.config.call_kinds import keyed
from shardparity.inputs.calls import Call, Row
from shardparity.inputs.sizes import LONG, MEDIUM
from shardparity.inputs.variations import DIFFERENTIABLE
from shardparity.parallelizers.training.results import Losses
from shardparity.subjects.subject import Subject
from shardparity.subjects.training_run import TrainingRun
from shardparity.system.errors import some_of

# Attentions and `return_dict` never meet: a loss over a whole tuple would count each rank's own heads.
CALLS = (
    Row(16, 13, "packed shift_labels num_items_in_batch use_cache"),
    # Two tokens leave some experts without any, and not the same ones on each replica.
    Row(1, 2, "unused-experts", "unused-experts"),
    Row(3, 7, "two-forwards", "two-forwards"),
    Row(1, LONG, "even no-mask far-positions num_items_in_batch output_hidden_states return_dict"),
    Row(16, 64, "even right-padding defaults unlabelled shift_labels num_items_in_batch return_dict eval-mode"),
    Row(1, LONG, "even full-mask no-labels inputs_embeds use_cache"),
    Row(4, 3, "no-mask num_items_in_batch output_attentions eager"),
    Row(8, 1, "no-mask logits_to_keep use_cache eager"),
    Row(1, 1, "full-mask defaults shift_labels num_items_in_batch output_hidden_states return_dict eval-mode eager"),
    Row(1, 128, "full-mask no-labels far-positions output_hidden_states output_attentions use_cache eval-mode eager"),
    Row(64, 3, "right-padding no-labels far-positions output_hidden_states output_attentions use_cache eager"),
    Row(4, MEDIUM, "even left-padding shift_labels output_hidden_states eager"),
    Row(4, 5, "encoder_hidden_states inputs_embeds input-gradient frozen", "input-gradient"),
    Row(1, 128, "even left-padding inputs_embeds logits_to_keep output_hidden_states return_dict frozen", "frozen"),
    Row(1, LONG, "even right-padding far-positions logits_to_keep return_dict eval-mode frozen", "frozen"),
    Row(24, 2, "no-mask no-labels inputs_embeds output_hidden_states eval-mode frozen", "frozen"),
    Row(64, 1, "full-mask shift_labels num_items_in_batch frozen", "frozen"),
)
_PASSES = 2
# A pipeline's own schedule calls the model, once for each backward pass, and may send its inputs away.
_BY_OUR_TRAINER = {"two-forwards", "input-gradient"}


def observe(subject: Subject) -> Observation:
    model, seen = subject.for_training(), Observation()
    if subject.case.has_own_schedule:
        subject.calls.varied = subject.calls.without(*_BY_OUR_TRAINER)
    eager = subject.eager_copy() if subject.calls.having("eager") else None
    frozen = None if subject.calls.skips("frozen") else copy_of(model)
    used = _with_every_weight(subject, TrainingRun.for_gradients(subject, model), seen)
    if eager is not None:
        _make(subject, eager, seen, used, subject.calls.having("eager"))
    if frozen is not None and freeze(frozen, with_embeddings=True):
        call = replace(subject.usual_call("padded rows, a layer frozen", "frozen"), batch=subject.stream[-1])
        _make(subject, frozen, seen, set(), [call, *subject.calls.having("frozen")])
    return seen


def _with_every_weight(subject: Subject, run: TrainingRun, seen: Observation) -> set[str]:
    """Returns the weights that get a gradient."""
    losses, used, count = list[Losses](), set[str](), subject.case.microbatches

    def first_pass(call: Call) -> None:
        losses.append(run.backward(subject.microbatches(0, 1)))
        run.record(seen, "gradient", gradients := run.gradients(), is_later=False, call=call.words)
        used.update(name for name, gradient in gradients.items() if gradient is not None)

    def further_passes(call: Call) -> None:
        """Each has other lengths, and nothing is cleared between them."""
        run.clear_gradients()
        losses.extend(run.backward(subject.microbatches(1 + number * count, count)) for number in range(_PASSES))
        run.record(seen, "accumulated gradient", run.gradients(), call=call.words)
        run.record_losses(seen, "loss", losses, call=call.words)
        seen.main = keyed("loss", call.words)

    subject.calls.make(seen, subject.usual_call("padded rows"), first_pass)
    subject.calls.make(seen, subject.usual_call("padded rows of other lengths"), further_passes)
    for call in subject.calls.without("eager", "frozen"):
        subject.calls.optionally(seen, call, partial(_one_pass, subject, run, seen, used))
    return used


def _make(subject: Subject, model: nn.Module, seen: Observation, used: set[str], calls: list[Call]) -> None:
    """On a further split."""
    subject.calls.hooks.before_call(calls[0])
    one_pass = partial(_one_pass, subject, TrainingRun.for_gradients(subject, model), seen, used)
    for call in calls:
        subject.calls.optionally(seen, call, one_pass)


def _one_pass(subject: Subject, run: TrainingRun, seen: Observation, used: set[str], call: Call) -> None:
    """`used` are the weights that must get a gradient."""
    run.clear_gradients()
    microbatches = subject.dealt([call.batch])
    names = sorted(microbatches[0].keys() & DIFFERENTIABLE) if "input-gradient" in call.kinds else []
    inputs = {name: microbatches[0][name].requires_grad_() for name in names}
    mode = run.in_eval_mode() if "eval-mode" in call.kinds else contextlib.nullcontext()
    with mode, run.calling_twice() if "two-forwards" in call.kinds else contextlib.nullcontext():
        losses = run.backward(microbatches)
    gradients = run.gradients()
    gradients |= {name: each.grad for name, each in inputs.items() if each.grad is not None}
    # DDP refuses such a call, unless it is told to expect one.
    if "unused-experts" not in call.kinds and (unused := sorted(name for name in used if gradients.get(name) is None)):
        subject.unavailable_if_unsplit(f"it leaves {some_of(unused)} unused")
    if not torch.tensor(losses.mean).isfinite():
        subject.unavailable_if_unsplit("its loss is not finite")
    # Expectations know these two calls' gradients by that name.
    kind = "accumulated gradient" if {"packed", "unused-experts"} & set(call.kinds) else "gradient"
    run.record(seen, kind, gradients, is_later=False, call=call.words)
    run.record_losses(seen, "loss", [losses], call=call.words, of_shared_rows=call.batch.rows < subject.ranks.replicas)
