"""diffusers' Ulysses attention on a tiny Wan transformer."""

from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, WanTransformer3DModel
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh


def build(return_dict: bool = False) -> tuple[nn.Module, dict[str, Any]]:
    sizes = {"num_attention_heads": 4, "attention_head_dim": 12, "ffn_dim": 40, "text_dim": 20, "freq_dim": 16}
    model = WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, rope_max_seq_len=32, **sizes)
    states = {"hidden_states": torch.randn(3, 4, 2, 8, 8), "encoder_hidden_states": torch.randn(3, 6, 20)}
    return model, states | {"timestep": torch.tensor([1, 20, 300]), "return_dict": return_dict}


def with_a_dict() -> tuple[nn.Module, dict[str, Any]]:
    return build(return_dict=True)


def split(model: WanTransformer3DModel, mesh: DeviceMesh) -> nn.Module:
    model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=mesh.size()))

    def add_up(gradient: Tensor) -> Tensor:
        dist.all_reduce(gradient := gradient.clone())
        return gradient

    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.register_hook(add_up)
    return model
