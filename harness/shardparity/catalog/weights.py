"""Seeded weights with no neutral values: a zero bias would hide being added twice."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from shardparity.system.seeds import derive_seed

VECTOR_SPREAD = 0.2
EMBEDDING_SPREAD = 0.3


def neutral_weights(model: nn.Module) -> list[str]:
    """Weights that are all zeros or all ones, as an untrained model or a fresh adapter has them, frozen or not."""
    floats = ((name, each) for name, each in model.named_parameters() if each.is_floating_point() and each.numel())
    return [name for name, weight in floats if _is_neutral(weight.detach())]


def _is_neutral(weight: torch.Tensor) -> bool:
    """The first element mostly tells."""
    first = weight[(0,) * weight.ndim]
    return float(first) in (0, 1) and bool((weight == first).all())


@torch.no_grad()
def randomize(model: nn.Module, seed: int, only: Collection[str] | None = None) -> None:
    """Redraws the weights named in `only`, or else all weights and the saved buffers."""

    def normal(name: str, like: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        return torch.randn(like.shape, generator=generator, dtype=torch.float32)

    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    head_sizes = _unscaled_queries(model)
    for name, weight in model.named_parameters():
        # What a tiny model froze is a fixed table, such as sinusoids, that checkpoints do not keep.
        if not (weight.is_floating_point() and (weight.requires_grad if only is None else name in only)):
            continue
        if weight.ndim < 2:
            weight.add_(normal(name, weight) * VECTOR_SPREAD)
        elif id(weight) in tables:
            weight.copy_(normal(name, weight) * EMBEDDING_SPREAD)
        else:
            # Keeps the size of what passes through, so that every layer matters.
            weight.copy_(normal(name, weight) / math.sqrt(_fan_in(weight) * head_sizes.get(id(weight), 1)))

    saved = model.state_dict().keys() if only is None else ()
    for name, buffer in model.named_buffers():
        if name in saved and buffer.is_floating_point():
            if bool((buffer == 0).all()):
                buffer.copy_(normal(name, buffer) * VECTOR_SPREAD)
            elif bool((buffer == 1).all()):
                buffer.copy_((normal(name, buffer) * VECTOR_SPREAD).exp())


def _unscaled_queries(model: nn.Module) -> dict[int, int]:
    """T5's attention leaves it to the query weights to scale its scores. Sharp scores magnify rounding."""
    modules: list[Any] = [
        each for each in model.modules() if hasattr(each, "key_value_proj_dim") and hasattr(each, "q")
    ]
    return {id(each.q.weight): each.key_value_proj_dim for each in modules}


def _fan_in(weight: torch.Tensor) -> int:
    return max(1, math.prod(weight.shape[1:]))
