"""Your own optimizer, with groups and ZeRO, and a function that balances experts after each step.

shardparity check own_optimizer:build --dp 2 --parallelizer own_optimizer:split \
    --training optimizer=own_optimizer:optimizer --training after_step=own_optimizer:balance
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from shardparity import assert_parity


class Mixture(nn.Module):
    def __init__(self, width=12, experts=5):
        super().__init__()
        self.router, self.experts = nn.Linear(width, experts), nn.Linear(width, experts * width)
        self.register_buffer("bias", torch.zeros(experts))
        self.register_buffer("load", torch.zeros(experts), persistent=False)

    def forward(self, states):
        scores = self.router(states).sigmoid()
        chosen = F.one_hot((scores + self.bias).topk(2).indices, len(self.bias)).sum(-2)
        if self.training:
            self.load += chosen.sum((0, 1))
        outputs = self.experts(states).unflatten(-1, (len(self.bias), -1)).tanh()
        return ((scores * chosen)[..., None] * outputs).sum(-2)


def build():
    return Mixture(), lambda rows, length: torch.randn(2, rows, length, 12).unbind(), F.mse_loss


def split(model, mesh):
    return DistributedDataParallel(model, device_mesh=mesh, broadcast_buffers=False)


def optimizer(model):
    matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0, "lr": 3e-3}]
    return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=1e-3)


def balance(model, mesh):
    """`mesh` is None for the unsplit model."""
    for layer in (each for each in model.modules() if isinstance(each, Mixture)):
        if mesh is not None:
            dist.all_reduce(layer.load, group=mesh.get_group("dp"))
        layer.bias += 0.01 * (layer.load.mean() - layer.load).sign()
        layer.load.zero_()


if __name__ == "__main__":
    training = {"optimizer": optimizer, "after_step": balance}
    assert_parity(build, split, {"dp": 2}, checks="training,checkpoint", training=training)
