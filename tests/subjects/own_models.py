"""Models as `module:function` gives them."""

import torch
from torch import nn


def mlp():
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(*blocks), {"input": torch.randn(5, 16)}


def wrong_inputs():
    return mlp()[0], {"input": torch.randn(5, 3)}


def all_zeros():
    model, inputs = mlp()
    for weight in model[-1].parameters():
        nn.init.zeros_(weight)
    return model, inputs


def no_inputs():
    return mlp()[0]
