"""Takes out of a model what no two runs would do alike: chance, and jumps that rounding can trigger."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from shardparity.catalog.adapters import is_of_transformers

_RATE = re.compile(r"drop|jitter|^mask_(time|feature)_prob$")
_CHOOSES_CODE = re.compile(r"layer_?drop|^mask_")
# Well under a half, so that to keep an activation is the likelier draw.
HIGHEST_RATE = 0.35
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_AUGMENTATIONS = {"pos_embed_shift", "pos_embed_jitter", "pos_embed_rescale"}
_KINK_WIDTH = 0.01


def for_training(model: nn.Module, dropout: float = 0.0) -> nn.Module:
    """In place, and in training mode. LayerDrop, stochastic depth, router jitter and SpecAugment are always off."""
    for owner, name in _rates(model):
        vars(owner)[name] = dropout if name == "p" or name.endswith("dropout") else 0.0
    return _trainable(model)


def with_own_dropout(model: nn.Module) -> nn.Module:
    """In place, and in training mode. What decides which code runs at all, as LayerDrop does, is off."""
    for owner, name in _rates(model):
        vars(owner)[name] = 0.0 if _CHOOSES_CODE.search(name) else min(vars(owner)[name], HIGHEST_RATE)
    return _trainable(model)


def has_dropout(model: nn.Module) -> bool:
    """By its modules' rates, since a config may have some that no module reads."""
    rates = ((owner, name) for owner, name in _rates(model) if isinstance(owner, nn.Module))
    return any(vars(owner)[name] and not _CHOOSES_CODE.search(name) for owner, name in rates)


def _trainable(model: nn.Module) -> nn.Module:
    for module in model.modules():
        config = getattr(vars(module).get("config"), "__dict__", {})
        config |= dict.fromkeys(_AUGMENTATIONS & config.keys())
        # With a cache, transformers lets packed texts attend to each other, and recomputation would fill it twice.
        config |= {"use_cache": False} if "use_cache" in config else {}
        if type(module) is nn.ReLU:
            vars(module)["forward"] = _relu
    return model.train()


def use_every_expert(model: nn.Module) -> bool:
    """In a narrow dtype, rounding flips some token's experts in every run, and faults drown in that noise."""
    found = routers(model)
    for router in found:
        vars(router)["top_k"] = router.num_experts
    return bool(found)


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    return {path: each for path, each in model.named_modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)}


def routers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if {"top_k", "num_experts"} <= vars(module).keys()]


def without_router_loss(model: Any) -> dict[str, bool]:
    """Arguments for a cached step. That loss takes the mask of the whole text for the mask of the one new token."""
    has_one = is_of_transformers(model) and getattr(model.config.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if has_one else {}


def copy_determinism(source: nn.Module, model: nn.Module) -> None:
    """Gives a model that was loaded afresh what was done to `source`, and no checkpoint keeps."""
    modules = dict(model.named_modules())
    for path, original in source.named_modules():
        if (module := modules.get(path)) is not None:
            for name, value in vars(original).items():
                if name in vars(module) and _is_rate(original, name, value):
                    # Only ever lowered, or a dropout that the load had lost would be put back.
                    vars(module)[name] = min(value, vars(module)[name] or 0.0)
                elif (name == "top_k" and name in vars(module)) or (value is _relu and type(module) is nn.ReLU):
                    vars(module)[name] = value


def _rates(model: nn.Module) -> Iterator[tuple[Any, str]]:
    configs = (vars(module).get("config") for module in model.modules())
    for owner in (*model.modules(), *(config for config in configs if isinstance(config, PretrainedConfig))):
        for name, value in list(vars(owner).items()):
            if _is_rate(owner, name, value):
                yield owner, name


def _is_rate(owner: Any, name: str, value: Any) -> bool:
    return type(value) is float and bool(_RATE.search(name) or (name == "p" and isinstance(owner, _DROPOUTS)))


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
