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
    """In training mode, without dropout and without a cache."""
    model = for_training(subject.model)
    if subject.is_reference and subject.dtype == torch.float64:
        if "notes on the loss" not in subject.known:
            subject.known["notes on the loss"] = _examine(subject, model)
        subject.notes += subject.known["notes on the loss"]
    return model


def freeze(model: nn.Module, with_embeddings: bool = False) -> bool:
    """The middle layer, which gradients must still pass through. Says whether anything was frozen."""
    layers = find_units(model).layer_modules
    modules = [layers[len(layers) // 2]] if len(layers) > 1 else []
    # As in prompt tuning, where the model is given embeddings and its own tables go unused.
    modules += [module for module in model.modules() if with_embeddings and isinstance(module, nn.Embedding)]
    trainable = {weight for weight in model.parameters() if weight.requires_grad}
    chosen = trainable & {weight for module in modules for weight in module.parameters()}
    for weight in chosen if chosen < trainable else ():
        weight.requires_grad_(False)
    return bool(chosen) and chosen < trainable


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
