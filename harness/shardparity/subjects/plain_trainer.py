"""The reference's training loop: torch's own clipping and loss scaling, on whole weights.

It shares with `Trainer` only what says what is to be trained: the optimizer's settings, the rates and the label counts.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardparity.catalog.classes import shifts_labels
from shardparity.catalog.determinism import batch_norms
from shardparity.config.functions import call_on, load_function
from shardparity.config.training import Training
from shardparity.parallelizers.training.merged import pretrained_within
from shardparity.parallelizers.training.microbatches import Microbatch, label_count
from shardparity.parallelizers.training.optimizer import State
from shardparity.parallelizers.training.results import Losses, Update
from shardparity.parallelizers.training.trainer import Loss
from shardparity.parallelizers.training.whole_optimizers import Optimizers
from shardparity.tensors.calling import call_with
from shardparity.tensors.contents import sum_of_squares

_LARGE = 2**20


class PlainTrainer:
    def __init__(
        self, model: nn.Module, training: Training, precision: torch.dtype | None, loss: Loss, replicas: int = 1
    ) -> None:
        """It is given the micro-batches of all `replicas`, one replica after another."""
        self.skipped: dict[int, bool] = {}
        """By step. A run in another dtype is given the plain run's, and skips the same."""
        norms = batch_norms(model).values() if replicas > 1 else ()
        self._statistics, self._replicas = [buffer for norm in norms for buffer in norm.buffers()], replicas
        self._model, self._training, self._precision, self._loss = model, training, precision, loss
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = Optimizers.of(model, self._weights, training, None)
        self._after_step = training.after_step and load_function(training.after_step)
        self._device = next(model.parameters()).device.type
        self._scaler = torch.amp.GradScaler(
            self._device,
            init_scale=training.loss_scale,
            growth_interval=training.loss_scale_interval,
            enabled=precision == torch.float16,
        )
        self.steps = 0
        self.changed_by_passes: set[str] = set()
        """With an `after_step`, the buffers that forward passes have changed."""

    def backward(self, microbatches: Sequence[Microbatch]) -> Losses:
        """Each replica keeps batch statistics of its own. Those that stay here are the first one's."""
        losses, first, own = list[float](), list[torch.Tensor](), max(1, len(microbatches) // self._replicas)
        before = {name: each.clone() for name, each in self._model.named_buffers() if self._training.after_step}
        for microbatch, share in zip(microbatches, self._shares(microbatches), strict=True):
            loss = self._loss_of(microbatch)
            self._scaler.scale(loss * share).backward()
            losses.append(loss.item())
            if len(losses) == own:
                first = [buffer.clone() for buffer in self._statistics]
        for buffer, value in zip(self._statistics, first, strict=True):
            buffer.copy_(value)
        now = dict(self._model.named_buffers())
        self.changed_by_passes |= {name for name, each in before.items() if not torch.equal(each, now[name])}
        return self._mean(microbatches, losses)

    def update(self) -> Update:
        skip = self.skipped.get(self.steps, False)
        scale, weights = self._scaler.get_scale(), self._weights.values()
        # The scaler wants one optimizer, and reads only its weights.
        stepper: Any = SimpleNamespace(param_groups=[{"params": list(weights)}], step=self._step)
        self._scaler.unscale_(stepper)
        norm = _clip(list(weights), self._training.clip or torch.inf)
        if self._scaler.is_enabled() or not skip:
            self._scaler.step(stepper)
        self._scaler.update()
        self._model.zero_grad()
        update = Update(float(norm), self._scaler.get_scale(), skip or self._scaler.get_scale() < scale)
        self.skipped.setdefault(self.steps, update.skipped)
        self.steps += 1
        return update

    @torch.no_grad()
    def _step(self) -> None:
        self._optimizer.step(self.steps)
        if self._after_step:
            call_on(self._after_step, self._model, None)

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Microbatch]) -> Losses:
        self._model.eval()
        losses = self.mean_loss(microbatches)
        self._model.train()
        return losses

    def mean_loss(self, microbatches: Sequence[Microbatch]) -> Losses:
        return self._mean(microbatches, [self._loss_of(microbatch).item() for microbatch in microbatches])

    @property
    def optimizer_state(self) -> State:
        return {name: state for name, weight in self._weights.items() if (state := self._optimizer.state_of(weight))}

    @property
    def optimizer_settings(self) -> State:
        return {name: self._optimizer.settings_of(weight) for name, weight in self._weights.items()}

    def _loss_of(self, microbatch: Microbatch) -> torch.Tensor:
        with torch.autocast(self._device, self._precision, enabled=self._precision is not None):
            return self._loss(call_with(self._model, microbatch), microbatch)

    def _shares(self, microbatches: Sequence[Microbatch]) -> list[float]:
        counts = [label_count(each, shifts_labels(type(pretrained_within(self._model)))) for each in microbatches]
        return [count / max(1, sum(counts)) for count in counts]

    def _mean(self, microbatches: Sequence[Microbatch], losses: list[float]) -> Losses:
        shares = self._shares(microbatches)
        return Losses(sum(loss * share for loss, share in zip(losses, shares, strict=True) if share), losses)


def _clip(weights: list[Any], threshold: float) -> torch.Tensor:
    """Over millions of elements, torch's own float32 norm is so far off that it would be most of the noise."""
    gradients = [each.grad for each in weights if each.grad is not None]
    if not any(each.numel() > _LARGE and each.is_cpu for each in gradients):
        return torch.nn.utils.clip_grad_norm_(weights, threshold)
    norm = torch.stack([sum_of_squares(each) for each in gradients]).sum().sqrt()
    torch.nn.utils.clip_grads_with_norm_(weights, threshold, norm)
    return norm
