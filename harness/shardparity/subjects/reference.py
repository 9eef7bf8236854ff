"""The unsplit model as a subject: splitting and joining change nothing."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from shardparity.catalog.copying import copy_of
from shardparity.config.parallelizers import splits_as_it_loads
from shardparity.config.plan import Plan
from shardparity.config.training import Training
from shardparity.inputs.batch import Batch
from shardparity.subjects.choices import Choice
from shardparity.subjects.objective import objective
from shardparity.subjects.plain_trainer import PlainTrainer
from shardparity.subjects.reloading import reloaded
from shardparity.subjects.subject import Subject
from shardparity.system.errors import UnavailableError
from shardparity.tensors.weights import Place

_SAME = {torch.float64: 1e-9, torch.float32: 1e-5}
_SKIPPED_STEPS = Choice[dict[int, bool]]("the steps that overflow")


@dataclass(kw_only=True)
class ReferenceSubject(Subject):
    is_reference: ClassVar[bool] = True

    notes_on_the_loss: list[str] | None
    """None until some run has found them out."""
    examines_the_loss: bool = False
    """It is the widest run."""
    notes: list[str] = field(default_factory=list)

    def split(self, model: nn.Module, plan: Plan | None = None) -> Any:
        self.calls.hooks.before_split(model)
        model = self.as_loaded(model)
        self.calls.hooks.after_split(model)
        return model

    def as_loaded(self, model: nn.Module) -> nn.Module:
        return reloaded(model) if splits_as_it_loads(self.case.methods) else model

    def trainer(self, twin: nn.Module, plan: Plan | None, places: Mapping[str, Place], **settings: Any) -> PlainTrainer:
        trainer = PlainTrainer(twin, **settings, replicas=self.ranks.replicas)
        trainable = sum(weight.requires_grad for weight in twin.parameters())
        trainer.skipped = self.calls.choices.settle(_SKIPPED_STEPS, {}, trainable)
        return trainer

    def scratch_folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory()

    def unavailable_if_unsplit(self, why: str) -> None:
        raise UnavailableError(why)

    def note_if_unsplit(self, note: str) -> None:
        self.notes.append(note)

    def for_training(self) -> nn.Module:
        model = super().for_training()
        if self.examines_the_loss:
            if self.notes_on_the_loss is None:
                self.notes_on_the_loss = _examine(self, model)
            self.notes += self.notes_on_the_loss
        return model


def _examine(subject: Subject, model: nn.Module) -> list[str]:
    """The reference is always given the twin's micro-batches. Where that changes nothing, it stands for the whole."""
    trainer = PlainTrainer(copy_of(model), Training(), None, partial(objective, own_loss=subject.loss))

    def loss(parts: int, seed: int) -> float:
        batch: Batch = subject.fresh_batch()
        with subject.running(training=True), torch.no_grad():
            torch.manual_seed(seed)
            return trainer.mean_loss([batch.dealt(part, parts).labelled for part in range(parts)]).mean

    whole, same = loss(1, seed=0), _SAME[subject.dtype]
    if abs(whole - loss(1, seed=1)) > same * abs(whole):
        raise UnavailableError(
            "the unsplit model draws random numbers in training mode that cannot be switched off; "
            "use nn.Dropout, or keep the rate in an attribute with 'drop' in its name"
        )
    if subject.batch.rows > 1 and abs(whole - loss(2, seed=0)) > same * abs(whole):
        return [
            "cutting a batch changes this model's loss, as batch norm, a contrastive or router loss or terms with "
            "counts of their own do, so the reference was micro-batched alike"
        ]
    return []
