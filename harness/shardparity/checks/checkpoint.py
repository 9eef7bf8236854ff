"""What is saved while split loads unsplit and under another plan, and resumes as if never interrupted."""

import contextlib
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardparity.catalog.copying import copy_of
from shardparity.checks.learner import Learner
from shardparity.checks.merged_form import lost_by_from_pretrained
from shardparity.checks.preparation import freeze, prepare
from shardparity.checks.subject import Subject
from shardparity.compare.observation import Measured, Observation, digest
from shardparity.core.calls import keyed
from shardparity.core.errors import ParityWarning, some_of
from shardparity.core.plan import Plan
from shardparity.inputs.calls import Call
from shardparity.parallelizers.training.merged import mergeable, own_buffers
from shardparity.parallelizers.training.trainer import Trainer

_Digests = dict[str, Any]


def observe(subject: Subject) -> Observation:
    blank, seen = prepare(subject), Observation(main="resumed loss")
    if "save_pretrained" in subject.methods and isinstance(blank, PreTrainedModel):
        seen.values["lost by the parallelizer's save_pretrained"] = _lost_by_own_save(subject, blank)
        subject.keep(seen)
    (_uninterrupted if subject.is_reference else _interrupted)(subject, blank, seen)
    subject.keep(seen)
    if not subject.skips("frozen") and freeze(blank):
        call = subject.usual_call("a layer frozen", "frozen")
        subject.make(seen, call, partial(_with_a_frozen_layer, subject, blank, seen))
    return seen


def _interrupted(subject: Subject, blank: nn.Module, seen: Observation) -> None:
    training, run = subject.settings.training, subject.folder / "run"
    first, saved_at = Learner(subject, copy_of(blank), mixed=True), training.steps - 1
    places = [Path(first.trainer.save(run))]
    for number in range(saved_at):
        first.step(number)
        places.append(Path(first.trainer.save(run)))
    saved = _digests(first)
    # The harness's own trainer cannot merge a model that the twin no longer contains.
    merges = isinstance(blank, PreTrainedModel) and (
        type(first.trainer) is not Trainer or mergeable(first.twin, first.weights)
    )
    if isinstance(blank, PreTrainedModel) and not merges:
        warnings.warn("the twin is no transformers model, so no merged form was saved", ParityWarning, stacklevel=1)
    if merges:
        first.trainer.save_pretrained(subject.folder / "merged")
    # A checkpoint that is written in the background must hold the step that it was taken at, and not this one.
    if training.save_async or type(first.trainer) is not Trainer:
        first.step(saved_at)
    first.trainer.wait()
    seen.values["checkpoints kept"] = str([number for number, place in enumerate(places) if place.exists()])
    # What is loaded unsplit is the same on any rank, so the first and the last share that work.
    if merges and subject.is_first_rank:
        folders = [subject.folder / "merged", *(places[-1:] if training.save_merged else [])]
        losses = {lost_by_from_pretrained(blank, folder, saved) for folder in folders}
        seen.values["lost by from_pretrained"] = max(losses, key=lambda lost: lost != subject.script["lost"])
    else:
        seen.elsewhere.add("lost by from_pretrained")
    subject.keep(seen)
    del first

    plans = {"unsplit": Plan(), "under another plan": subject.another_plan(blank), "under the same plan": None}
    for name, plan in plans.items():
        if (name == "under another plan" and plan is None) or (name == "unsplit" and not subject.is_last_rank):
            seen.elsewhere.add(f"changed by loading {name}")
            continue
        learner = Learner(subject, copy_of(blank), mixed=True, plan=plan)
        # A load must replace every value that a twin has, and whatever it keeps from its earlier calls.
        _halve(learner)
        if plan is None and not subject.skips("load"):
            with subject.running():
                learner.trainer.evaluate(subject.microbatches(0, 1))
        learner.trainer.load(run)
        seen.values[f"changed by loading {name}"] = some_of(_changed(saved, _digests(learner)))
    _resume(learner, saved_at, seen)


def _with_a_frozen_layer(subject: Subject, model: nn.Module, seen: Observation, call: Call) -> None:
    """What does not train must be saved too, since it may have been loaded or changed."""
    changed = []
    if not subject.is_reference:
        learner = Learner(subject, model, mixed=True)
        learner.trainer.save(subject.folder / "frozen")
        learner.trainer.wait()
        saved = _digests(learner)
        _halve(learner)
        learner.trainer.load(subject.folder / "frozen")
        changed = _changed(saved, _digests(learner))
    seen.values[keyed("changed by loading under the same plan", call.words)] = some_of(changed)


def _changed(saved: _Digests, loaded: _Digests) -> list[str]:
    return sorted(key for key in saved.keys() | loaded.keys() if saved.get(key) != loaded.get(key))


@torch.no_grad()
def _halve(learner: Learner) -> None:
    for tensor in (*learner.weights.held.values(), *own_buffers(learner.twin).values()):
        if tensor.is_floating_point():
            tensor.mul_(0.5)


def _lost_by_own_save(subject: Subject, blank: nn.Module) -> str:
    """The weights are changed first, so that what was loaded cannot be saved in their place."""
    learner = Learner(subject, copy_of(blank), mixed=True)
    with torch.no_grad():
        for weight in learner.weights.held.values():
            weight.mul_(2)
    with tempfile.TemporaryDirectory() if subject.is_reference else contextlib.nullcontext(subject.folder) as parent:
        subject.save_pretrained(learner.twin, Path(parent) / "own")
        return lost_by_from_pretrained(blank, Path(parent) / "own", _digests(learner), subject.is_reference)


def _uninterrupted(subject: Subject, blank: nn.Module, seen: Observation) -> None:
    """The reference saves only to learn what transformers itself does not bring back."""
    learner, saved_at = Learner(subject, copy_of(blank), mixed=True), subject.settings.training.steps - 1
    for number in range(saved_at):
        learner.step(number)
    seen.values["checkpoints kept"] = str(list(range(saved_at + 1))[-subject.settings.training.keep_checkpoints :])
    if isinstance(learner.twin, PreTrainedModel):
        if "lost" not in subject.script:
            with tempfile.TemporaryDirectory() as folder:
                learner.twin.save_pretrained(folder)
                subject.script["lost"] = lost_by_from_pretrained(learner.twin, Path(folder), _digests(learner), True)
        if lost := subject.script["lost"]:
            subject.notes.append(f"transformers does not bring these back even unsplit: {lost}")
        seen.values["lost by from_pretrained"] = lost
    subject.keep(seen)
    seen.values |= {f"changed by loading {how}": "" for how in ("unsplit", "under another plan", "under the same plan")}
    _resume(learner, saved_at, seen)


def measured_by_training(trained: Observation) -> Observation:
    """The reference never stops, so its floats are those of `training`'s last step."""
    floats = {name: value for name, value in trained.values.items() if isinstance(value, Measured)}
    losses, each = floats["loss"].tensor, floats["loss of each micro-batch"].tensor
    seen = Observation({f"resumed {name}": value for name, value in floats.items() if value.kind == "update"})
    seen.values["resumed loss"] = Measured(losses[-1:])
    seen.values["resumed loss of each micro-batch"] = Measured(each.chunk(len(losses))[-1])
    return seen


def _resume(learner: Learner, step: int, seen: Observation) -> None:
    losses, update = learner.step(step)
    learner.record_losses(seen, "resumed loss", [losses])
    seen.values["resumed loss scales"] = str([float(update.loss_scale)])
    learner.record(seen, "resumed update", learner.updates())


def _digests(learner: Learner) -> _Digests:
    """Of the weights and the optimizer's state, with every version that any rank has of each."""
    kinds = {"weight": learner.values(), **learner.optimizer_state()}
    own = {
        f"{kind} of {name}": digest(value) if isinstance(value, torch.Tensor) else value
        for kind, values in kinds.items()
        for name, value in values.items()
    }
    versions: dict[str, set[Any]] = {"steps taken": {learner.trainer.steps}}
    # Replicas differ in their batch statistics, and the first one's count.
    buffers = {f"buffer {name}": {digest(buffer.cpu())} for name, buffer in own_buffers(learner.twin).items()}
    for earlier in reversed(learner.weights.from_every_rank(buffers)):
        versions |= earlier
    for rank in learner.weights.from_every_rank(own):
        for key, value in rank.items():
            versions.setdefault(key, set()).add(value)
    return versions
