"""A plain torch module that is built on the meta device, with inputs from a function and a loss of its own.

shardparity check plain_module:build --tp 2 --parallelizer plain_module:split
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardparity import assert_parity

VOCABULARY, WIDTH = 50, 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, states):
        return states + self.down(F.gelu(self.up(self.norm(states.cumsum(1)))))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(number): Block() for number in range(4)})
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        states = self.embed(tokens)
        for block in self.blocks.values():
            states = block(states)
        return self.head(states)


def inputs(rows, length):
    """The last is the target of the loss."""
    return torch.randint(VOCABULARY, (rows, length)), torch.randint(VOCABULARY, (rows, length))


def loss(logits, tags):
    return F.cross_entropy(logits.flatten(0, 1), tags.flatten())


def build():
    with torch.device("meta"):
        return Tagger(), inputs, loss


def split(model, mesh):
    for block in model.blocks.values():
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


if __name__ == "__main__":
    assert_parity(build, split, {"tp": 2}, checks="forward,gradients")
