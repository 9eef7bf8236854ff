"""Parallelizers written as a user would write them: right ones, and ones with a fault each."""

import os
import signal
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from shardparity.compat import cache_argument


class RowSplit(nn.Module):
    def __init__(self, linear, mesh, biases=1, wire=None):
        super().__init__()
        self.rank, self.size, self.group = mesh.get_local_rank(), mesh.size(), mesh.get_group()
        self.weight = nn.Parameter(linear.weight.detach().chunk(self.size, dim=1)[self.rank].clone())
        self.bias, self.biases, self.wire = linear.bias, biases, wire

    def forward(self, states):
        part = F.linear(states.chunk(self.size, dim=-1)[self.rank], self.weight).to(self.wire or states.dtype)
        dist.all_reduce(part, group=self.group)
        return part.to(states.dtype) + self.biases * self.bias


def rows(model, mesh, **fault):
    for layer in model.base_model.encoder.layer:
        layer.output.dense = RowSplit(layer.output.dense, mesh, **fault)
    return model


def dtensor_mlp(model, mesh):
    for layer in model.base_model.encoder.layer:
        parallelize_module(layer, mesh, {"intermediate.dense": ColwiseParallel(), "output.dense": RowwiseParallel()})
    return model


def in_chunks(model, mesh, size):
    """Of a Llama. The MLP's later chunks come out a little too small."""
    styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, styles)
        layer.mlp.register_forward_hook(lambda _, __, out: torch.cat([out[:, :size], 0.99 * out[:, size:]], 1))
    return model


def dtensor_attention(model, mesh):
    styles = {f"self.{name}": ColwiseParallel() for name in ("query", "key", "value")}
    for layer in model.base_model.encoder.layer:
        parallelize_module(layer.attention, mesh, styles | {"output.dense": RowwiseParallel()})
    return model


def heads_reported_backwards(model, mesh):
    def reverse(_, args, output):
        if output.attentions:
            output.attentions = tuple(each.flip(1) for each in output.attentions)

    model.register_forward_hook(reverse)
    return dtensor_attention(model, mesh)


def nothing(model, mesh):
    return model


def nothing_but_a_collective(model, mesh):
    model.register_forward_pre_hook(lambda *_: dist.barrier())
    return model


def same_weight_dropped_everywhere(model, mesh):
    model.base_model.encoder.layer[0].attention.self.key.bias = None
    return model


def weights_renamed_as_buffers(model, mesh):
    dense = model.base_model.encoder.layer[mesh.get_local_rank()].output.dense
    weight = dense.weight.detach()
    del dense.weight
    dense.register_buffer("weight", weight)
    return model


def tp_alone(model, mesh):
    return rows(model, mesh["tp"])


def untied_head(model, mesh):
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
    return parallelize_module(
        model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate(), use_local_output=True)}
    )


def first_mask_kept(model, mesh):
    masks = []

    def keep(_, args, kwargs):
        masks.append(kwargs["attention_mask"])
        return args, kwargs | {"attention_mask": masks[0]}

    model.register_forward_pre_hook(keep, with_kwargs=True)
    return rows(model, mesh)


class ExampleBakedIn:
    def parallelize(self, model, context):
        baked = {"input_ids": context.example_inputs["input_ids"]}
        model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | baked), with_kwargs=True)
        return rows(model, context.mesh)


def scorer(model, mesh, scale=1):
    model.body = RowSplit(model.body, mesh)
    model.head.weight.data *= scale
    return model


def weights_out_of_sight(model, mesh):
    shell = nn.Module()
    shell.forward = lambda **inputs: model(**inputs)
    return shell


def bias_twice(model, mesh):
    return rows(model, mesh, biases=2)


def half_precision_reduce(model, mesh):
    return rows(model, mesh, wire=torch.float16)


def _without(name):
    def split(model, mesh):
        def drop(_, args, kwargs):
            return args, {key: value for key, value in kwargs.items() if key != name}

        model.register_forward_pre_hook(drop, with_kwargs=True)
        return rows(model, mesh)

    return split


mask_dropped = _without("attention_mask")
token_types_dropped = _without("token_type_ids")
labels_dropped = _without("labels")
attentions_dropped = _without("output_attentions")


def vocabulary_edge_lost(model, mesh):
    edge = model.config.vocab_size // 2
    model.get_input_embeddings().register_forward_hook(lambda _, args, out: out * (args[0] != edge)[..., None])
    return rows(model, mesh)


def _editing_output(edit):
    def split(model, mesh):
        def hook(_, args, kwargs, output):
            return edit(output, kwargs, mesh.get_local_rank())

        model.register_forward_hook(hook, with_kwargs=True)
        return rows(model, mesh)

    return split


@_editing_output
def one_element_on_rank_one(output, inputs, rank):
    output.logits[1, 2, 7] += 1e-3 * rank


@_editing_output
def nan_in_padding(output, inputs, rank):
    output.logits[inputs["attention_mask"] == 0] = torch.nan


@_editing_output
def zeros_in_padding(output, inputs, rank):
    output.logits[inputs["attention_mask"] == 0] = 0


@_editing_output
def last_row_lost(output, inputs, rank):
    output.logits = output.logits[:-1]


@_editing_output
def widened(output, inputs, rank):
    output.logits = output.logits.double()


@_editing_output
def bare_tuple(output, inputs, rank):
    return output.to_tuple()


@_editing_output
def stale_cache(output, inputs, rank):
    for name in ("cache", "past_key_values"):
        if name in output:
            output[name].layers[2].values.mul_(1.01)


def _on_rank_one(act):
    def split(model, mesh):
        if mesh.get_local_rank() == 1:
            model.register_forward_pre_hook(lambda *_: act())
        return rows(model, mesh)

    return split


@_on_rank_one
def raising():
    raise NotImplementedError("no kernel for [bold]this[/bold] \x1b[2J")


@_on_rank_one
def crashing():
    os.kill(os.getpid(), signal.SIGSEGV)


@_on_rank_one
def exiting():
    os._exit(0)


@_on_rank_one
def hanging():
    time.sleep(600)


def forgetting_to_return(model, mesh):
    rows(model, mesh)


def patching_torch(model, mesh):
    """Wrong if its ranks have ever split a model of another class."""
    if vars(F).setdefault("patched_by_a_parallelizer", type(model)) is not type(model):
        return bias_twice(model, mesh)
    return rows(model, mesh)


class _Stage(nn.Module):
    """A two-stage pipeline that answers on its last stage alone."""

    def __init__(self, model, mesh, scale):
        super().__init__()
        self.model, self.first = model, mesh.get_local_rank("pp") == 0
        encoder = model.base_model.encoder
        encoder.layer = encoder.layer[:2] if self.first else encoder.layer[2:]
        if self.first:
            encoder.layer[-1].register_forward_hook(lambda _, args, states: dist.send(states * scale, 1))
        else:
            model.base_model.embeddings.register_forward_hook(lambda _, args, states: (dist.recv(states, 0), states)[1])

    def forward(self, **inputs):
        output = self.model(**inputs)
        return None if self.first else output


def last_stage_answers(model, mesh, scale=1.0):
    return _Stage(model, mesh, scale)


class Declining:
    def declines(self, model, plan):
        return "only even vocabularies" if model.config.vocab_size % 2 else None

    def parallelize(self, model, context):
        raise AssertionError("a declined model must never get here")


def replicated(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group("dp"), find_unused_parameters=True)


def fully_sharded(model, mesh):
    for layer in model.base_model.encoder.layer:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def first_replicas_rows(model, mesh):
    def overwrite(_, args, kwargs):
        first = [kwargs]
        dist.broadcast_object_list(first, 0)
        return args, first[0]

    model.register_forward_pre_hook(overwrite, with_kwargs=True)
    return replicated(model, mesh)


def replicas_from_other_weights(model, mesh):
    twin = replicated(model, mesh)
    model.base_model.encoder.layer[0].output.dense.weight.data.mul_(1 + 0.01 * dist.get_rank())
    return twin


class InSlices(nn.Module):
    def __init__(self, linear, count):
        super().__init__()
        self.weights = nn.ParameterList(part.clone() for part in linear.weight.detach().chunk(count))

    def forward(self, states):
        return torch.cat([F.linear(states, weight) for weight in self.weights], -1)


def head_in_three_slices(model, mesh):
    model.lm_head = InSlices(model.lm_head, 3)
    return model


class OwnKeyValueHead(nn.Module):
    def __init__(self, linear, head, width):
        super().__init__()
        self.weight = nn.Parameter(linear.weight.detach().split(width)[head].clone())
        self.bias = nn.Parameter(linear.bias.detach().split(width)[head].clone())

    def forward(self, states):
        return F.linear(states, self.weight, self.bias)


def shared_key_value_heads(model, mesh, spoil_a_copy=False):
    """For four ranks and two key-value heads."""
    for layer in model.base_model.layers:
        attention = layer.self_attn
        parallelize_module(attention, mesh, {"q_proj": ColwiseParallel(), "o_proj": RowwiseParallel()})
        for name in ("k_proj", "v_proj"):
            own = OwnKeyValueHead(getattr(attention, name), dist.get_rank() // 2, attention.head_dim)
            setattr(attention, name, own)
        attention.num_key_value_groups = 1

    def spoil(_, args, output):
        cache = output.get(cache_argument(model))
        if cache is not None and cache.get_seq_length() > output.logits.shape[1] and dist.get_rank() == 3:
            cache.layers[0].keys = cache.layers[0].keys * 1.1

    if spoil_a_copy:
        model.register_forward_hook(spoil)
    return model


def one_of_two_tables_in_slices(model, mesh):
    table = model.get_encoder().embed_tokens
    first, second = table.weight.split(106)
    table.forward = lambda ids: torch.where(
        (ids < 106)[..., None], F.embedding(ids.clamp(max=105), first), F.embedding((ids - 106).clamp(min=0), second)
    )
    return model


def half_the_channels_of_each_state(model, mesh):
    def halve(_, args, output):
        if output.hidden_states:
            output.hidden_states = tuple(each.chunk(2, 1)[dist.get_rank()] for each in output.hidden_states)

    model.register_forward_hook(halve)
    return parallelize_module(model, mesh, {"classifier": RowwiseParallel(input_layouts=Replicate())})
