"""Llama with its MLPs split, and with its vocabulary, its sequence or its heads split too."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import LlamaConfig, LlamaForCausalLM

from shardparity.parallelizers.protocol import Context
from shardparity.selftest.planted.layers import Column, Row, RowWithEveryBias, ranks_of
from shardparity.tensors.weights import Shard


def split(model: Any, mesh: DeviceMesh, row: type[Row] = Row) -> Any:
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.gate_proj, mlp.up_proj = Column(mlp.gate_proj, mesh), Column(mlp.up_proj, mesh)
        mlp.down_proj = row(mlp.down_proj, mesh)
    return model


def bias_on_every_rank(model: Any, mesh: DeviceMesh) -> Any:
    return split(model, mesh, RowWithEveryBias)


class _PaddedHead(nn.Module):
    def __init__(self, linear: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.ranks, self.size, width = ranks_of(mesh), linear.out_features, math.ceil(linear.out_features / mesh.size())
        self.first = width * mesh.get_local_rank()
        own = linear.weight.detach()[self.first : self.first + width]
        self.tokens = range(self.first, self.first + len(own))
        self.weight = nn.Parameter(F.pad(own, (0, 0, 0, width - len(own))))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        self.scores = F.linear(self.ranks.fan_out(states), self.weight)
        return self.ranks.gather(self.scores, -1)[..., : self.size].contiguous()


class SplitVocabulary:
    """The loss is taken from each rank's own scores, which are padded to one width."""

    def parallelize(self, model: Any, context: Context) -> Any:
        assert context.mesh is not None
        head = model.lm_head = _PaddedHead(model.lm_head, context.mesh)
        model.loss_function = lambda logits, labels, *_, **more: self._loss(head, labels, more)
        return _sampling_together(model)

    def shards(self, model: Any, context: Context) -> dict[str, Shard]:
        return {"lm_head.weight": Shard("lm_head.weight", 0, model.lm_head.tokens)}

    def _loss(self, head: _PaddedHead, labels: torch.Tensor, more: dict[str, Any]) -> torch.Tensor:
        shifted = F.pad(labels[:, 1:], (0, 1), value=-100) if more.get("shift_labels") is None else more["shift_labels"]
        counts = shifted != -100
        scores, targets = self._real(head, head.scores[counts].float()), shifted[counts]
        scores = scores - head.ranks.reduce(scores.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
        is_target = targets[:, None] == torch.arange(scores.shape[1], device=scores.device) + head.first
        losses = self._total(head, scores.exp().sum(-1)).log() - head.ranks.sum((scores * is_target).sum(-1))
        return losses.mean() if (count := more.get("num_items_in_batch")) is None else losses.sum() / count

    def _real(self, head: _PaddedHead, scores: torch.Tensor) -> torch.Tensor:
        return scores[:, : len(head.tokens)]

    def _total(self, head: _PaddedHead, own: torch.Tensor) -> torch.Tensor:
        return head.ranks.sum(own)


class LossFromOwnVocabulary(SplitVocabulary):
    def _total(self, head: _PaddedHead, own: torch.Tensor) -> torch.Tensor:
        return own * dist.get_world_size()


class PaddingInTheSoftmax(SplitVocabulary):
    def _real(self, head: _PaddedHead, scores: torch.Tensor) -> torch.Tensor:
        return scores


def split_sequence(model: Any, mesh: DeviceMesh, rounding: Any = math.ceil) -> Any:
    """Each rank takes the norm before the MLP for its own run of tokens."""
    ranks = ranks_of(mesh)

    def norm_in_runs(norm: Any, states: torch.Tensor) -> torch.Tensor:
        length = rounding(states.shape[1] / mesh.size())
        is_own = torch.arange(states.shape[1], device=states.device) // max(1, length) == mesh.get_local_rank()
        normed = F.rms_norm(ranks.fan_out(states).float(), norm.weight.shape, eps=norm.variance_epsilon)
        return ranks.sum(normed.to(states.dtype) * ranks.fan_out(norm.weight) * is_own[:, None])

    for norm in (layer.post_attention_layernorm for layer in model.model.layers):
        norm.forward = norm_in_runs.__get__(norm)
    return split(model, mesh)


def length_rounded_down(model: Any, mesh: DeviceMesh) -> Any:
    return split_sequence(model, mesh, math.floor)


def two_key_value_heads() -> Any:
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 211}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.15, attn_implementation="eager"))


def split_heads(model: Any, mesh: DeviceMesh, head: int | None = None) -> Any:
    """With fewer key-value heads than ranks, each rank computes all of them and keeps the one that its queries use."""
    ranks, count = ranks_of(mesh), model.config.num_key_value_heads
    own = mesh.get_local_rank() * count // mesh.size() if head is None else head
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.o_proj = Column(attention.q_proj, mesh), Row(attention.o_proj, mesh)
        attention.num_key_value_groups = model.config.num_attention_heads // mesh.size()
        for linear in (attention.k_proj, attention.v_proj):
            linear.register_forward_hook(lambda _, args, heads: ranks.fan_out(heads).chunk(count, -1)[own])
    return model


def copies_counted_as_heads(model: Any, mesh: DeviceMesh) -> Any:
    return split_heads(model, mesh, mesh.get_local_rank() % model.config.num_key_value_heads)


class SamplesApart:
    def parallelize(self, model: Any, context: Context) -> Any:
        assert context.mesh is not None
        return split(model, context.mesh)


class SamplesTogether(SamplesApart):
    def parallelize(self, model: Any, context: Context) -> Any:
        return _sampling_together(super().parallelize(model, context))


def _sampling_together(model: Any) -> Any:
    generate = model.generate

    def with_the_first_ranks_seed(**arguments: Any) -> Any:
        seeds = [torch.initial_seed()]
        dist.broadcast_object_list(seeds, 0)
        torch.manual_seed(seeds[0])
        return generate(**arguments)

    model.generate = with_the_first_ranks_seed
    return model
