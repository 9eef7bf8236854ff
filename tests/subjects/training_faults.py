"""Splits that compute the right outputs, and go wrong only when they learn, generate or save."""

import dataclasses
import json

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import splits
from shardparity import Trainer
from shardparity.compat import cache_argument


def _dense(model):
    return model.base_model.encoder.layer[0].output.dense


def gradient_doubled(model, mesh):
    _dense(splits.dtensor_mlp(model, mesh)).weight.register_hook(lambda gradient: gradient * 2)
    return model


def gradient_wrong_on_one_rank(model, mesh):
    _dense(splits.dtensor_mlp(model, mesh)).bias.register_hook(lambda gradient: gradient * (1 + 0.01 * dist.get_rank()))
    return model


def gradient_missing(model, mesh):
    _dense(splits.dtensor_mlp(model, mesh)).bias.requires_grad_(False)
    return model


def frozen_layer_thawed(model, mesh):
    return splits.dtensor_mlp(model, mesh).requires_grad_()


def accumulated_gradient_summed_again(model, mesh):
    """Right after one backward pass."""
    norm, earlier = splits.dtensor_mlp(model, mesh).base_model.embeddings.LayerNorm.weight, []
    norm.register_hook(
        lambda gradient: earlier.append(norm.grad) or gradient + (0 if earlier[-1] is None else earlier[-1])
    )
    return model


def new_length_erases_gradients(model, mesh):
    lengths = []

    def erase(_, args, kwargs):
        lengths.append(kwargs["input_ids"].shape[1])
        if len(set(lengths[-2:])) > 1:
            model.zero_grad()

    model.register_forward_pre_hook(erase, with_kwargs=True)
    return splits.dtensor_mlp(model, mesh)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states):
        return states.view_as(states)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states):
        states = states.clone()
        dist.all_reduce(states)
        return states

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def plain_shards(model, mesh, sums_input_gradients=True):
    """Megatron's MLP with no DTensor, and under other names."""
    for layer in model.base_model.encoder.layer:
        first, second = layer.intermediate.dense, layer.output.dense
        layer.intermediate.dense = _Shard(first, 0, _Enter.apply if sums_input_gradients else lambda x: x, lambda x: x)
        layer.output.dense = _Shard(second, 1, lambda x: x, _Leave.apply)
    return model


class _Shard(nn.Module):
    def __init__(self, linear, axis, enter, leave):
        super().__init__()
        self.enter, self.leave, trainable = enter, leave, linear.weight.requires_grad
        self.matrix = nn.Parameter(linear.weight.detach().chunk(2, axis)[dist.get_rank()].clone(), trainable)
        self.shift = (
            linear.bias if axis else nn.Parameter(linear.bias.detach().chunk(2)[dist.get_rank()].clone(), trainable)
        )

    def forward(self, states):
        return self.leave(self.enter(states) @ self.matrix.T) + self.shift


class Faulty:
    """Sharded data parallelism, with a trainer that has the fault which the options name."""

    def parallelize(self, model, context):
        return splits.fully_sharded(model, context.mesh)

    def trainer(self, model, context, **settings):
        return FAULTS[context.options["fault"]](model, context, **settings)


class NeverUpdates(Trainer):
    def update(self):
        before = [weight.detach().clone() for weight in self.model.parameters()]
        update = super().update()
        for weight, value in zip(self.model.parameters(), before, strict=True):
            weight.data.copy_(value)
        return update


class OneShardNeverUpdates(Trainer):
    def update(self):
        own = _dense(self.model).weight.to_local().detach()
        before, update = own.clone(), super().update()
        if dist.get_rank() == 1:
            own.copy_(before)
        return update


class ClipsByItsOwnShards(Trainer):
    def update(self):
        own = [weight.grad.to_local() for weight in self.model.parameters() if weight.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(own))
        for gradient in own:
            gradient.mul_(min(1, self.training.clip / norm))
        return dataclasses.replace(super().update(), norm=norm)


class MeanOfMeans(Trainer):
    def backward(self, microbatches):
        losses = super().backward(microbatches)
        for weight in self.model.parameters():
            weight.grad = None
        for microbatch in microbatches:
            (self.model(**microbatch).loss / len(microbatches)).backward()
        return losses


class ScalesDrift(Trainer):
    def update(self):
        gradients = [weight.grad.to_local() for weight in self.model.parameters() if weight.grad is not None]
        is_finite, before = all(gradient.isfinite().all() for gradient in gradients), self.loss_scale
        update = super().update()
        self.loss_scale = before * 2 if is_finite else self.loss_scale
        return dataclasses.replace(update, loss_scale=self.loss_scale)


class RecomputesWithNewMasks(Trainer):
    def __init__(self, model, context, training, **settings):
        super().__init__(model, context, training=training.model_copy(update={"recompute": False}), **settings)
        for layer in model.base_model.encoder.layer:
            vars(layer).pop("forward", None)
            if training.recompute:
                layer.forward = lambda *args, run=layer.forward, **kwargs: torch.utils.checkpoint.checkpoint(
                    run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs
                )


class IgnoresRecompute(Trainer):
    def __init__(self, model, context, training, **settings):
        super().__init__(model, context, training=training.model_copy(update={"recompute": False}), **settings)


class ForgetsAdamsStep(Trainer):
    def load(self, folder):
        super().load(folder)
        for state in self.optimizer_state.values():
            state["step"].zero_()


class ForgetsItsProgress(Trainer):
    def save(self, folder):
        saved = super().save(folder)
        if dist.get_rank() == 0:
            progress = json.loads((saved / "progress.json").read_text())
            (saved / "progress.json").write_text(json.dumps(progress | {"steps": 0}))
        dist.barrier()
        return saved


class MergesOneRanksShards(Trainer):
    def save_pretrained(self, folder):
        state = {
            name: value.full_tensor() for name, value in self.model.state_dict().items() if isinstance(value, DTensor)
        }
        state["bert.encoder.layer.0.output.dense.weight"][24:] = 0
        if dist.get_rank() == 0:
            type(self.model).__mro__[2](self.model.config).save_pretrained(folder, state_dict=state)
        dist.barrier()


class IgnoresPrecision(Trainer):
    def __init__(self, model, context, precision, **settings):
        super().__init__(model, context, **settings)


class NeverPrunes(Trainer):
    def __init__(self, model, context, training, **settings):
        super().__init__(model, context, training=training.model_copy(update={"keep_checkpoints": 9}), **settings)


class MovesFrozenWeights(Trainer):
    def update(self):
        self.model.base_model.encoder.layer[2].attention.self.key.bias.data.mul_(0.999)
        return super().update()


class SavesItsOwnHeadCount(Trainer):
    def save_pretrained(self, folder):
        self.model.config.num_attention_heads //= 2
        super().save_pretrained(folder)
        self.model.config.num_attention_heads *= 2


class LosesBuffers(Trainer):
    def load(self, folder):
        super().load(folder)
        for name, buffer in self.model.named_buffers():
            buffer.mul_(not name.endswith("running_mean"))


class FaultyWhole(Faulty):
    def parallelize(self, model, context):
        return fully_shard(model, mesh=context.mesh, reshard_after_forward=True)


class Unsteady(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, states):
        return self.layers[1](nn.functional.dropout(self.layers[0](states), 0.5, self.training))


def unsteady():
    return Unsteady(), {"states": torch.randn(5, 4)}


FAULTS = {kind.__name__: kind for kind in (Trainer, *Trainer.__subclasses__())}


def sharded_decoder(model, mesh):
    for layer in model.base_model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _decoder_mlp(model, mesh):
    styles = {"gate_proj": splits.ColwiseParallel(), "up_proj": splits.ColwiseParallel()}
    for layer in model.base_model.layers:
        splits.parallelize_module(layer.mlp, mesh, styles | {"down_proj": splits.RowwiseParallel()})
    return model


def leaves_seeding_to_the_script(model, mesh):
    return _decoder_mlp(model, mesh)


def ranks_sample_apart(model, mesh):
    model.register_forward_hook(lambda *_: torch.rand(dist.get_rank()).sum().item() * 0 or None)
    return _decoder_mlp(model, mesh)


class RanksSampleApart:
    def parallelize(self, model, context):
        return _decoder_mlp(model, context.mesh)


def generating(model, mesh, fault=None):
    generate = model.generate

    def seeded_alike(*args, **kwargs):
        torch.manual_seed(0)
        return generate(*args, **kwargs | ({"do_sample": False} if fault == "never samples" else {}))

    def spoil(_, args, kwargs):
        cache = kwargs.get(cache_argument(model))
        is_later_step = cache is not None and cache.get_seq_length() > 0
        if fault == "padding forgotten" and is_later_step:
            kwargs["attention_mask"] = None
        if fault == "beams not reordered" and cache is not None:
            cache.reorder_cache = lambda _: None
        return args, kwargs

    model.generate = seeded_alike
    model.register_forward_pre_hook(spoil, with_kwargs=True)
    if fault == "same tokens from other logits":
        model.lm_head.weight.data.mul_(1.01)
    return _decoder_mlp(model, mesh)
