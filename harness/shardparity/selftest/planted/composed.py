"""The built-in splits, with a fault in joining them or in their trainer."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import distribute_tensor

from shardparity.parallelizers.builtin import BuiltinParallelizer
from shardparity.parallelizers.protocol import Context
from shardparity.parallelizers.training.microbatches import Microbatch
from shardparity.parallelizers.training.results import Losses, Update
from shardparity.parallelizers.training.trainer import Trainer
from shardparity.tensors.host import full_tensor


class Builtin(BuiltinParallelizer):
    pass


class EmbeddingComesBackFrozen(Builtin):
    def deparallelize(self, model: Any, context: Context) -> Any:
        super().deparallelize(model, context)
        model.get_input_embeddings().weight.requires_grad_(False)
        return model


class HooksStayBehind(Builtin):
    def parallelize(self, model: Any, context: Context) -> Any:
        model.bert.embeddings.register_forward_hook(lambda _, args, states: states)
        return super().parallelize(model, context)


class TiedCopiesAveraged(Builtin):
    def trainer(self, model: Any, context: Context, **settings: Any) -> Trainer:
        trainer: Any = super().trainer(model, context, **settings)
        backward = trainer.backward
        (tied,) = (weight for name, weight in model.named_parameters() if name.endswith(("wte.weight", "head.weight")))

        def averaging(microbatches: Sequence[Microbatch]) -> Losses:
            before = 0 if tied.grad is None else tied.grad.clone()
            losses: Losses = backward(microbatches)
            tied.grad = before + (tied.grad - before) / context.plan.pp
            return losses

        trainer.backward = averaging
        return trainer  # type: ignore[no-any-return]


class ClipsEachStage(Builtin):
    def trainer(self, model: Any, context: Context, training: Any, **settings: Any) -> Trainer:  # type: ignore[override]
        trainer: Any = super().trainer(model, context, training=training.model_copy(update={"clip": 0}), **settings)
        update = trainer.update

        def clipping() -> Update:
            own = float(torch.nn.utils.clip_grad_norm_(model.parameters(), training.clip))
            done: Update = update()
            return dataclasses.replace(done, norm=own)

        trainer.update = clipping
        return trainer  # type: ignore[no-any-return]


class FusedRowsMisordered(Builtin):
    """Under another plan, it takes each fused weight for the tp ranks' parts laid end to end."""

    def trainer(self, model: Any, context: Context, **settings: Any) -> Trainer:
        trainer: Any = super().trainer(model, context, **settings)
        load = trainer.load

        @torch.no_grad()
        def loading(folder: Path) -> None:
            load(folder)
            for weight in (block.attn.c_attn.weight for block in model.transformer.h if context.plan.tp == 1):
                whole = full_tensor(weight).unflatten(1, (3, 2, -1)).transpose(1, 2).flatten(1)
                weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements))

        trainer.load = loading
        return trainer  # type: ignore[no-any-return]
