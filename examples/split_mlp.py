"""A parallelizer that splits each MLP of a Llama between the tensor-parallel ranks.

shardparity check LlamaForCausalLM --tp 2 --parallelizer split_mlp:split
"""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def split(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            parallelize_module(module, mesh["tp"], plan)
    return model
