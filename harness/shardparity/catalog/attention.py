"""A model with eager attention, which alone returns its weights."""

import copy
from typing import Any

import torch
from torch import nn

from shardparity import compat
from shardparity.catalog.copying import copy_of
from shardparity.catalog.steadying import steady_like


def with_eager_attention(model: Any) -> nn.Module:
    """A copy. Older models choose an attention class as they are built, so such a one is built again."""
    eager: Any = copy_of(model)
    eager.set_attn_implementation("eager")
    if compat.attention_implementation(eager) != "eager":
        tensors = dict(eager.named_parameters(remove_duplicate=False)) | dict(
            eager.named_buffers(remove_duplicate=False)
        )
        with torch.random.fork_rng(devices=[]):
            eager = type(model)._from_config(copy.deepcopy(model.config), attn_implementation="eager")
        for name, tensor in tensors.items():
            path, _, own = name.rpartition(".")
            setattr(eager.get_submodule(path), own, tensor)
        steady_like(model, eager)
    result: nn.Module = eager.train(model.training)
    return result
