"""What is saved while split loads unsplit and under another plan, and resumes as if never interrupted."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardparity.catalog.steadying import for_training
from shardparity.checks.learner import Learner
from shardparity.checks.subject import Subject
from shardparity.compare.observation import Observation, digest
from shardparity.core.errors import one_line, some_of
from shardparity.core.plan import Plan

NEEDS = ("parallelize",)
_Digests = dict[str, Any]


def observe(subject: Subject) -> Observation:
    training, seen = subject.settings.training, Observation(main="resumed loss")
    blank = for_training(subject.model)
    first, saved_at = Learner(subject, copy.deepcopy(blank), mixed=True), max(1, training.steps - 1)
    later = range(saved_at, max(training.steps, saved_at + 1))
    if subject.is_reference:
        return _uninterrupted(subject, first, saved_at, later, seen)

    run = subject.folder / "run"
    for number in range(saved_at):
        first.step(number)
        latest = first.trainer.save(run)
    saved = _digests(first)
    if isinstance(blank, PreTrainedModel):
        first.trainer.save_pretrained(subject.folder / "merged")
    # A checkpoint that is written in the background must hold the step that it was taken at, and not this one.
    first.step(saved_at)
    first.trainer.wait()
    seen.values["checkpoints kept"] = sum(path.is_dir() for path in run.iterdir())
    if isinstance(blank, PreTrainedModel):
        folders = [subject.folder / "merged", *([Path(latest)] if training.save_merged else [])]
        losses = {_lost_by_from_pretrained(blank, folder, saved) for folder in folders}
        seen.values["lost by from_pretrained"] = max(losses, key=lambda lost: lost != subject.script["lost"])
    del first

    plans = {"unsplit": Plan(), "under another plan": subject.another_plan(blank), "under the same plan": None}
    for name, plan in plans.items():
        if name == "under another plan" and plan is None:
            seen.elsewhere.add(f"changed by loading {name}")
            continue
        learner = Learner(subject, copy.deepcopy(blank), mixed=True, plan=plan)
        learner.trainer.load(run)
        loaded = _digests(learner)
        changed = [key for key in saved.keys() | loaded.keys() if saved.get(key) != loaded.get(key)]
        seen.values[f"changed by loading {name}"] = some_of(sorted(changed))
    _resume(learner, later, seen)
    return seen


def _uninterrupted(subject: Subject, learner: Learner, saved_at: int, later: range, seen: Observation) -> Observation:
    """The reference saves only to learn what transformers itself does not bring back."""
    for number in range(saved_at):
        learner.step(number)
    seen.values["checkpoints kept"] = min(saved_at, subject.settings.training.keep_checkpoints)
    if isinstance(learner.twin, PreTrainedModel):
        if "lost" not in subject.script:
            with tempfile.TemporaryDirectory() as folder:
                learner.twin.save_pretrained(folder)
                subject.script["lost"] = _lost_by_from_pretrained(learner.twin, Path(folder), _digests(learner), True)
        seen.values["lost by from_pretrained"] = subject.script["lost"]
    seen.values |= {f"changed by loading {how}": "" for how in ("unsplit", "under another plan", "under the same plan")}
    _resume(learner, later, seen)
    return seen


def _resume(learner: Learner, steps: range, seen: Observation) -> None:
    losses, updates = zip(*(learner.step(number) for number in steps), strict=True)
    learner.record_losses(seen, "resumed loss", losses)
    seen.values["resumed loss scales"] = str([float(update.loss_scale) for update in updates])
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
    for rank in learner.weights.from_every_rank(own):
        for key, value in rank.items():
            versions.setdefault(key, set()).add(value)
    return versions


def _lost_by_from_pretrained(like: Any, folder: Path, saved: _Digests, must_load: bool = False) -> str:
    try:
        loaded, report = type(like).from_pretrained(folder, output_loading_info=True)
    except Exception as error:
        if must_load:
            raise
        return f"everything, since it raised {one_line(error)}"
    lost = [name for name, weight in loaded.named_parameters() if {digest(weight)} != saved.get(f"weight of {name}")]
    lost += [f"{name} ({kind})" for kind in ("missing", "unexpected") for name in report[f"{kind}_keys"]]
    lost += [f"the tie of {name}" for name in _tied(like) ^ _tied(loaded)]
    return some_of(sorted(lost))


def _tied(model: nn.Module) -> set[str]:
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
