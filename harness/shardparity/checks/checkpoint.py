"""What is saved while split loads unsplit and under another plan, and resumes as if never interrupted."""

import json
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardparity.catalog.adapters import is_of_transformers
from shardparity.catalog.copying import copy_of
from shardparity.catalog.units import freeze
from shardparity.compare.observation import Measured, Observation
from shardparity.config.call_kinds import keyed, unkeyed
from shardparity.config.plan import Plan
from shardparity.inputs.calls import Call
from shardparity.parallelizers.training.merged import mergeable, own_buffers
from shardparity.parallelizers.training.trainer import Trainer
from shardparity.subjects.choices import Choice
from shardparity.subjects.reloading import lost_by_from_pretrained
from shardparity.subjects.subject import Subject
from shardparity.subjects.training_run import TrainingRun
from shardparity.subjects.twin import Twin
from shardparity.system.allocator import close_gaps, release_memory
from shardparity.system.errors import ParityWarning, some_of
from shardparity.tensors.contents import digest

_Digests = dict[str, Any]
_LOST = Choice[str]("what transformers does not bring back")


def observe(subject: Subject) -> Observation:
    blank, seen = subject.for_training(), Observation(main="resumed loss")
    if "save_pretrained" in subject.case.methods and is_of_transformers(blank):
        seen.values["lost by the parallelizer's save_pretrained"] = _lost_by_own_save(subject, blank)
        subject.calls.keep(seen)
    # The one check with two programs: a twin that is stopped and resumed must equal a reference that never stops.
    _interrupted(subject, blank, seen) if isinstance(subject, Twin) else _uninterrupted(subject, blank, seen)
    subject.calls.keep(seen)
    if not subject.calls.skips("frozen") and freeze(blank):
        call = subject.usual_call("a layer frozen", "frozen")
        subject.calls.make(seen, call, partial(_with_a_frozen_layer, subject, blank, seen))
    return seen


def _interrupted(subject: Twin, blank: nn.Module, seen: Observation) -> None:
    training, folder = subject.settings.training, subject.folder / "run"
    first, saved_at = TrainingRun(subject, copy_of(blank), mixed=True), training.steps - 1
    places = [Path(first.trainer.save(folder))]
    for number in range(saved_at):
        first.step(number)
        close_gaps()
        places.append(Path(first.trainer.save(folder)))
    saved = _digests(first)
    # The harness's own trainer cannot merge a model that the twin no longer contains.
    merges = is_of_transformers(blank) and (type(first.trainer) is not Trainer or mergeable(first.twin, first.weights))
    if is_of_transformers(blank) and not merges:
        warnings.warn("the twin is no transformers model, so no merged form was saved", ParityWarning, stacklevel=1)
    if merges:
        first.trainer.save_pretrained(subject.folder / "merged")
    # A checkpoint that is written in the background must hold the step that it was taken at, and not this one.
    if training.save_async or type(first.trainer) is not Trainer:
        first.step(saved_at)
    first.trainer.wait()
    seen.values["checkpoints kept"] = str([number for number, place in enumerate(places) if place.exists()])
    del first
    release_memory()
    # What is loaded unsplit is the same on any rank, so the first and the last share that work.
    if merges and subject.ranks.rank == 0:
        folders = [subject.folder / "merged", *(places[-1:] if training.save_merged else [])]
        losses = {lost_by_from_pretrained(blank, each, saved) for each in folders}
        seen.values["lost by from_pretrained"] = max(losses, key=lambda lost: lost != subject.calls.choices.get(_LOST))
    else:
        seen.elsewhere.add("lost by from_pretrained")
    subject.calls.keep(seen)

    plans = {"unsplit": Plan(), "under another plan": subject.another_plan(blank), "under the same plan": None}
    for name, plan in plans.items():
        if (name == "under another plan" and plan is None) or (name == "unsplit" and not subject.ranks.is_last):
            seen.elsewhere.add(f"changed by loading {name}")
            continue
        run = TrainingRun(subject, copy_of(blank), mixed=True, plan=plan)
        # A load must replace every value that a twin has, and whatever it keeps from its earlier calls.
        _halve(run)
        if plan is None and not subject.calls.skips("load"):
            run.warm_up()
        run.load(folder)
        seen.values[f"changed by loading {name}"] = some_of(_changed(saved, _digests(run)))
        if plan is None:
            _resume(run, saved_at, seen)
        del run


def _with_a_frozen_layer(subject: Subject, model: nn.Module, seen: Observation, call: Call) -> None:
    """What does not train must be saved too, since it may have been loaded or changed."""
    changed = []
    if isinstance(subject, Twin):
        run = TrainingRun(subject, model, mixed=True)
        run.trainer.save(subject.folder / "frozen")
        run.trainer.wait()
        saved = _digests(run)
        _halve(run)
        run.load(subject.folder / "frozen")
        changed = _changed(saved, _digests(run))
    seen.values[keyed("changed by loading under the same plan", call.words)] = some_of(changed)


def _changed(saved: _Digests, loaded: _Digests) -> list[str]:
    return sorted(key for key in saved.keys() | loaded.keys() if saved.get(key) != loaded.get(key))


@torch.no_grad()
def _halve(run: TrainingRun) -> None:
    for tensor in (*run.weights.held.values(), *own_buffers(run.twin).values()):
        if tensor.is_floating_point():
            tensor.mul_(0.5)


def _lost_by_own_save(subject: Subject, blank: nn.Module) -> str:
    """The weights are changed first, so that what was loaded cannot be saved in their place."""
    run = TrainingRun(subject, copy_of(blank), mixed=True)
    with torch.no_grad():
        for weight in run.weights.held.values():
            weight.mul_(2)
    with subject.scratch_folder() as parent:
        subject.save_pretrained(run.twin, Path(parent) / "own")
        return lost_by_from_pretrained(blank, Path(parent) / "own", _digests(run), subject.is_reference)


def _uninterrupted(subject: Subject, blank: nn.Module, seen: Observation) -> None:
    """The reference saves only to learn what transformers itself does not bring back."""
    run, saved_at = TrainingRun(subject, copy_of(blank), mixed=True), subject.settings.training.steps - 1
    for number in range(0 if subject.lent else saved_at):
        run.step(number)
    seen.values["checkpoints kept"] = str(list(range(saved_at + 1))[-subject.settings.training.keep_checkpoints :])
    if is_of_transformers(run.twin):
        if (lost := subject.calls.choices.get(_LOST)) is None:
            with subject.scratch_folder() as folder:
                run.twin.save_pretrained(folder)
                lost = subject.calls.choices.settle(
                    _LOST, lost_by_from_pretrained(run.twin, Path(folder), _digests(run), True)
                )
        if lost:
            subject.note_if_unsplit(f"transformers does not bring these back even unsplit: {lost}")
        seen.values["lost by from_pretrained"] = lost
    subject.calls.keep(seen)
    seen.values |= {f"changed by loading {how}": "" for how in ("unsplit", "under another plan", "under the same plan")}
    if subject.lent:
        seen.values |= subject.lent.values
    else:
        _resume(run, saved_at, seen)


def measured_by(trained: Observation) -> Observation:
    """The reference never stops, so its values are those of `training`'s last step."""
    floats = {name: value for name, value in trained.values.items() if isinstance(value, Measured)}
    losses, each = floats["loss"].tensor, floats["loss of each micro-batch"].tensor
    seen = Observation()
    seen.values["resumed loss of each micro-batch"] = Measured(each.chunk(len(losses))[-1], is_later=True)
    seen.values["resumed loss"] = Measured(losses[-1:], by_step=True)
    seen.values["resumed loss scales"] = str(json.loads(str(trained.values["loss scales"]))[-1:])
    updates = (name for name in trained.values if name.startswith("update of ") and not unkeyed(name)[1])
    seen.values |= {f"resumed {name}": _as_resumed(trained.values[name]) for name in updates}
    return seen


def _as_resumed(update: Any) -> Any:
    return replace(update, kind="resumed update") if isinstance(update, Measured) else update


def _resume(run: TrainingRun, step: int, seen: Observation) -> None:
    losses, update = run.step(step)
    run.record_losses(seen, "resumed loss", [losses])
    seen.values["resumed loss scales"] = str([float(update.loss_scale)])
    run.record(seen, "resumed update", run.updates())


def _digest(_: str, whole: torch.Tensor) -> str:
    return digest(whole)


def _digests(run: TrainingRun) -> _Digests:
    """Of the weights and the optimizer's state, with every version that any rank has of each."""
    kinds = {"weight": run.values(_digest), **run.optimizer_state(_digest)}
    own = {f"{kind} of {name}": value for kind, values in kinds.items() for name, value in values.items()}
    versions: dict[str, set[Any]] = {"steps taken": {run.trainer.steps}}
    # Replicas differ in their batch statistics, and the first one's count.
    buffers = {f"buffer {name}": {digest(buffer.cpu())} for name, buffer in own_buffers(run.twin).items()}
    for earlier in reversed(run.weights.from_every_rank(buffers)):
        versions |= earlier
    for rank in run.weights.from_every_rank(own):
        for key, value in rank.items():
            versions.setdefault(key, set()).add(value)
    return versions
