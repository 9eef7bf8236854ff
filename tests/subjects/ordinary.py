"""PyTorch's own splits of a Llama, as its tutorials write them."""

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM


def _compiled(model, backend, in_place):
    if backend and in_place:
        model.compile(backend=backend)
    return torch.compile(model, backend=backend) if backend and not in_place else model


def ddp(model, mesh, backend=None, in_place=False):
    return _compiled(DistributedDataParallel(model), backend, in_place)


def fsdp(model, mesh, backend=None, in_place=False):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return _compiled(fully_shard(model, mesh=mesh), backend, in_place)


def tensor(model, mesh, backend=None, in_place=False):
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles = {name: ColwiseParallel() for name in columns}
    styles |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, styles)
    return _compiled(model, backend, in_place)


def small():
    """One layer, since compiling takes seconds for each."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 211, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.2))
