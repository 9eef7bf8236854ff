"""BERT with its MLPs split."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardparity.selftest.planted.layers import Column, Row, RowWithEveryBias, ranks_of


def split(model: Any, mesh: DeviceMesh, row: type[Row] = Row) -> Any:
    for layer in model.bert.encoder.layer:
        layer.intermediate.dense = Column(layer.intermediate.dense, mesh)
        layer.output.dense = row(layer.output.dense, mesh)
    return model


def _layers(model: Any, mesh: DeviceMesh) -> Any:
    return split(model, mesh).bert.encoder.layer


def bias_added_twice(model: Any, mesh: DeviceMesh) -> Any:
    return split(model, mesh, RowWithEveryBias)


def fp16_reduce(model: Any, mesh: DeviceMesh) -> Any:
    for layer in _layers(model, mesh):
        layer.output.dense.leave = lambda part: ranks_of(mesh).sum(part.half()).to(part.dtype)
    return model


def wrong_bias_shard(model: Any, mesh: DeviceMesh) -> Any:
    biases = [layer.intermediate.dense.bias.detach() for layer in model.bert.encoder.layer]
    for layer, bias in zip(_layers(model, mesh), biases, strict=True):
        layer.intermediate.dense.bias.data = bias.chunk(mesh.size())[0].clone()
    return model


def norm_not_loaded(model: Any, mesh: DeviceMesh) -> Any:
    _layers(model, mesh)[2].output.LayerNorm.reset_parameters()
    return model


def _without(name: str, model: Any) -> Any:
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {name: None}), with_kwargs=True)
    return model


def mask_dropped(model: Any, mesh: DeviceMesh) -> Any:
    return _without("attention_mask", split(model, mesh))


def token_types_dropped(model: Any, mesh: DeviceMesh) -> Any:
    return _without("token_type_ids", split(model, mesh))


def microbatch_order(model: Any, mesh: DeviceMesh) -> Any:
    _layers(model, mesh)[1].register_forward_hook(lambda _, args, states: torch.cat(states.chunk(2)[::-1]))
    return model


def vocabulary_boundary(model: Any, mesh: DeviceMesh) -> Any:
    edge = model.config.vocab_size // mesh.size()
    model.get_input_embeddings().register_forward_hook(lambda _, args, rows: rows * (args[0] != edge)[..., None])
    return split(model, mesh)


def tanh_gelu(model: Any, mesh: DeviceMesh) -> Any:
    for layer in _layers(model, mesh):
        layer.intermediate.intermediate_act_fn = nn.GELU("tanh")
    return model


def untied_weights(model: Any, mesh: DeviceMesh) -> Any:
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
    return split(model, mesh)


def gradient_not_summed(model: Any, mesh: DeviceMesh) -> Any:
    _layers(model, mesh)[2].intermediate.dense.enter = lambda states: states
    return model


def layer_skipped(model: Any, mesh: DeviceMesh) -> Any:
    del _layers(model, mesh)[2]
    return model


def frozen_layer_thawed(model: Any, mesh: DeviceMesh) -> Any:
    for layer in _layers(model, mesh):
        layer.intermediate.dense.weight = nn.Parameter(layer.intermediate.dense.weight.detach())
    return model
