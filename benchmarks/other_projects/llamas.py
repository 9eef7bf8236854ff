"""Tiny sizes of the Llamas of Lightning's example and of torchtitan, and the call of torchtitan's parallelizer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

SIZES = {"dim": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 96, "multiple_of": 8}
Subject = tuple[nn.Module, Callable[[int, int], tuple[Tensor, ...]], Callable[[Tensor, Tensor], Tensor]]


def inputs(rows: int, length: int) -> tuple[Tensor, ...]:
    return torch.randint(SIZES["vocab_size"], (2, rows, length)).unbind()


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def lightning() -> Subject:
    from model import ModelArgs, Transformer

    return Transformer(ModelArgs(**SIZES)), inputs, loss


def titan() -> Subject:
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs

    with torch.device("meta"):
        return Transformer(TransformerModelArgs(max_seq_len=4096, **SIZES)), inputs, loss


def titan_split(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    from torchtitan.config import JobConfig
    from torchtitan.distributed import ParallelDims, parallel_dims
    from torchtitan.models.llama3 import parallelize_llama

    # Without an accelerator, torchtitan assumes CUDA.
    parallel_dims.device_type = mesh.device_type
    degrees, job = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)), JobConfig()
    job.training.mixed_precision_param = "float32"
    ones = dict.fromkeys(("dp_replicate", "cp", "pp", "ep", "etp"), 1)
    dims = ParallelDims(dp_shard=degrees.get("fsdp", 1), tp=degrees.get("tp", 1), world_size=mesh.size(), **ones)
    parallelize_llama(model, dims, job)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # gloo has no sum that scales first.
            module.set_force_sum_reduction_for_comms(True)
    return model


titan_split.sums_gradients = True
