"""Readies the unsplit model for a check that trains it."""

import torch
from torch import nn

from shardparity.catalog.copying import copy_of
from shardparity.catalog.steadying import for_training
from shardparity.catalog.units import find_units
from shardparity.checks.plain_trainer import PlainTrainer
from shardparity.checks.subject import Subject
from shardparity.compare.objective import objective
from shardparity.core.errors import UnavailableError
from shardparity.inputs.batch import Batch

_SAME_IN_FLOAT64 = 1e-9


def prepare(subject: Subject) -> nn.Module:
    """In training mode without dropout, and with a layer frozen that gradients must still pass through."""
    model = for_training(subject.model)
    if (layer := frozen_layer(model)) is not None:
        layer.requires_grad_(False)
    if subject.is_reference and subject.dtype == torch.float64:
        if "notes on the loss" not in subject.known:
            subject.known["notes on the loss"] = _examine(subject, model)
        subject.notes += subject.known["notes on the loss"]
    return model


def frozen_layer(model: nn.Module) -> nn.Module | None:
    layers = find_units(model).layer_modules
    return layers[len(layers) // 2] if len(layers) > 1 else None


def _examine(subject: Subject, model: nn.Module) -> list[str]:
    """The reference is always given the twin's micro-batches. Where that changes nothing, it stands for the whole."""
    trainer = PlainTrainer(copy_of(model), subject.settings.training, None, objective)

    def loss(parts: int, seed: int) -> float:
        batch: Batch = subject.fresh_batch()
        with subject.running(training=True), torch.no_grad():
            torch.manual_seed(seed)
            return trainer.mean_loss([batch.dealt(part, parts).labelled for part in range(parts)]).mean

    whole = loss(1, seed=0)
    if abs(whole - loss(1, seed=1)) > _SAME_IN_FLOAT64 * abs(whole):
        raise UnavailableError(
            "the unsplit model draws random numbers in training mode that cannot be switched off; "
            "use nn.Dropout, or keep the rate in an attribute with 'drop' in its name"
        )
    if subject.batch.rows > 1 and abs(whole - loss(2, seed=0)) > _SAME_IN_FLOAT64 * abs(whole):
        return [
            "cutting a batch changes this model's loss, as batch norm, a contrastive or router loss or terms with "
            "counts of their own do, so the reference was micro-batched alike"
        ]
    return []
