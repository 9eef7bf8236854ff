"""Takes out of a model what no two runs would do alike: chance, and jumps that rounding can trigger."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

_RATE = re.compile(r"drop|jitter|^mask_(time|feature)_prob$")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_KINK_WIDTH = 0.01


def for_training(model: nn.Module, dropout: float = 0.0) -> nn.Module:
    """In place, and in training mode. LayerDrop, stochastic depth, router jitter and SpecAugment are always off."""
    for owner, name in _rates(model):
        vars(owner)[name] = dropout if name == "p" or name.endswith("dropout") else 0.0
    for module in model.modules():
        if type(module) is nn.ReLU:
            vars(module)["forward"] = _relu
    return model.train()


def use_every_expert(model: nn.Module) -> bool:
    """In a narrow dtype, rounding flips some token's experts in every run, and faults drown in that noise."""
    routers = [module for module in model.modules() if {"top_k", "num_experts"} <= vars(module).keys()]
    for router in routers:
        vars(router)["top_k"] = router.num_experts
    return bool(routers)


def _rates(model: nn.Module) -> Iterator[tuple[Any, str]]:
    configs = (vars(module).get("config") for module in model.modules())
    for owner in (*model.modules(), *(config for config in configs if isinstance(config, PretrainedConfig))):
        for name, value in list(vars(owner).items()):
            if type(value) is float and (_RATE.search(name) or (name == "p" and isinstance(owner, _DROPOUTS))):
                yield owner, name


def _relu(states: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = _Relu.apply(states)
    return result


class _Relu(torch.autograd.Function):
    """The same values, with a ramp for the step in the gradient. A large model has inputs within an ulp of zero."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(states)
        return states.relu()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        (states,) = ctx.saved_tensors
        return torch.mul(gradient, (states / _KINK_WIDTH + 0.5).clamp(0, 1))
