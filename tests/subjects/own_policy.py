"""A user's own model, and the policy that they register for it."""

import torch
from torch import nn

from shardparity import Policy, register_policy


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.project, self.merge = 4, nn.Linear(16, 48), nn.Linear(16, 16)
        self.temperature = nn.Parameter(torch.rand(4, 1, 1) + 0.5)

    def forward(self, states):
        query, key, value = (
            part.unflatten(-1, (self.count, -1)).transpose(1, 2) for part in self.project(states).chunk(3, -1)
        )
        mixed = (query @ key.mT * self.temperature).softmax(-1) @ value
        return states + self.merge(mixed.transpose(1, 2).flatten(2))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(31, 16), nn.Linear(16, 31)
        self.blocks = nn.ModuleList(Mixer() for _ in range(2))

    def forward(self, ids):
        states = self.table(ids)
        for block in self.blocks:
            states = block(states)
        return self.head(states)


def build():
    return Stack(), {"ids": torch.randint(31, (5, 7))}


register_policy(
    Policy(
        name="mixer",
        classes="Mixer",
        column="project",
        fused={"project": 3},
        row="merge",
        weights="temperature",
        heads="count",
    )
)
