"""DDP and FSDP2, and trainers for them."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from shardparity.catalog.units import find_units
from shardparity.parallelizers.protocol import Context
from shardparity.parallelizers.training.microbatches import Microbatch, label_count
from shardparity.parallelizers.training.results import Losses, Update
from shardparity.parallelizers.training.trainer import Trainer
from shardparity.selftest.planted.layers import rows_and_tokens


def replicate(model: Any, mesh: DeviceMesh, **settings: Any) -> Any:
    return DistributedDataParallel(model, process_group=mesh.get_group(), **settings)


def replicas_start_apart(model: Any, mesh: DeviceMesh) -> Any:
    if mesh.get_local_rank():
        model.cls.predictions.transform.dense.reset_parameters()
    return replicate(model, mesh, init_sync=False)


def shard(model: Any, mesh: DeviceMesh | None) -> Any:
    for layer in find_units(model).layer_modules:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def new_shape_erases_gradients(model: Any, mesh: DeviceMesh) -> Any:
    lengths: list[int] = []

    def rebuild(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        lengths.append(rows_and_tokens(args, kwargs)[1])
        if len(set(lengths[-2:])) > 1:
            model.zero_grad()

    model.register_forward_pre_hook(rebuild, with_kwargs=True)
    return shard(model, mesh)


def replicas_finish_apart(model: Any, mesh: DeviceMesh) -> Any:
    model.generate = partial(model.generate, synced_gpus=False)
    return shard(model, mesh)


class Sharded:
    program: ClassVar[type[Trainer]] = Trainer

    def parallelize(self, model: Any, context: Context) -> Any:
        return shard(model, context.mesh)

    def trainer(self, model: Any, context: Context, **settings: Any) -> Trainer:
        return self.program(model, context, **settings)


class SavesWhole(Sharded):
    def save_pretrained(self, model: Any, folder: Path, context: Context) -> None:
        model.save_pretrained(folder, state_dict=self._gathered(model))

    def _gathered(self, model: Any) -> dict[str, torch.Tensor]:
        return {name: weight.full_tensor() for name, weight in model.named_parameters()}


class OneRankGathers(SavesWhole):
    def save_pretrained(self, model: Any, folder: Path, context: Context) -> None:
        if dist.get_rank() == 0:
            super().save_pretrained(model, folder, context)


class UntiedHeadNotSaved(SavesWhole):
    def parallelize(self, model: Any, context: Context) -> Any:
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
        return super().parallelize(model, context)

    def _gathered(self, model: Any) -> dict[str, torch.Tensor]:
        return {name: whole for name, whole in super()._gathered(model).items() if name != "lm_head.weight"}


def _trained_by(program: type[Trainer]) -> type[Sharded]:
    return type(program.__name__, (Sharded,), {"program": program})


class _OwnBackward(Trainer):
    """Reports the right losses, and differentiates others."""

    def backward(self, microbatches: Sequence[Microbatch]) -> Losses:
        losses, counts = self.evaluate(microbatches), [label_count(each, False) for each in microbatches]
        for microbatch, weight in zip(microbatches, self.weights(counts), strict=True):
            (self.model(**microbatch).loss * weight).backward()
        return losses

    def weights(self, counts: list[int]) -> list[float]:
        raise NotImplementedError


@_trained_by
class GradientsNotNormalized(_OwnBackward):
    def weights(self, counts: list[int]) -> list[float]:
        return list(map(float, counts))


@_trained_by
class MeanOfOwnTokens(_OwnBackward):
    def weights(self, counts: list[int]) -> list[float]:
        return [count / sum(counts) for count in counts]


@_trained_by
class NewMasksOnRecomputation(Trainer):
    def __init__(self, model: Any, context: Context, training: Any, **settings: Any) -> None:
        super().__init__(model, context, training=training.model_copy(update={"recompute": False}), **settings)
        for layer in find_units(model).layer_modules:
            vars(layer).pop("forward", None)
            if training.recompute:
                vars(layer)["forward"] = partial(
                    checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
                )


@_trained_by
class ScalesDrift(Trainer):
    def update(self) -> Update:
        gradients: list[Any] = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        is_finite, before = all(gradient.to_local().isfinite().all() for gradient in gradients), self.loss_scale
        update = super().update()
        self.loss_scale = before * 2 if is_finite else before / 2
        return dataclasses.replace(update, loss_scale=self.loss_scale)


@_trained_by
class LastShardNeverUpdates(Trainer):
    def update(self) -> Update:
        model: Any = self.model
        own = model.get_input_embeddings().weight.to_local().detach()
        before, update = own.clone(), super().update()
        if dist.get_rank() == dist.get_world_size() - 1:
            own.copy_(before)
        return update


@_trained_by
class GroupsShareAStepCounter(Trainer):
    def update(self) -> Update:
        update = super().update()
        for state in self.optimizer_state.values():
            state["step"].add_(1)
        return update


@_trained_by
class StepCountNotSaved(Trainer):
    def load(self, folder: str | Path) -> None:
        super().load(folder)
        for state in self.optimizer_state.values():
            state["step"].zero_()
