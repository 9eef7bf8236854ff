"""Finds out whether cutting a batch changes a model's mathematics, so that the result can say so."""

import copy

import torch

from shardparity.checks.plain_trainer import PlainTrainer
from shardparity.checks.subject import Subject
from shardparity.compare.objective import objective

_SAME = 1e-9


def note_effect_of_cutting(subject: Subject) -> None:
    """The reference is always given the twin's micro-batches. Where that changes nothing, it stands for the whole."""
    batch = subject.fresh_batch()
    if subject.dtype != torch.float64 or batch.rows < 2:
        return
    trainer = PlainTrainer(copy.deepcopy(subject.model), subject.settings.training, None, objective)
    with subject.running(training=True), torch.no_grad():
        parts = [batch.dealt(part, 2).labelled for part in range(2)]
        whole, cut = (trainer.mean_loss(microbatches).mean for microbatches in ([batch.labelled], parts))
    if abs(whole - cut) > _SAME * abs(whole):
        subject.notes.append(
            "cutting a batch changes this model's loss, as batch norm, a contrastive or router loss or terms with "
            "counts of their own do, so the reference was micro-batched alike"
        )
