"""A model with eager attention, which alone returns its weights."""

import copy
from typing import Any

import torch
from torch import nn

from shardparity import compat
from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import copy_determinism
from shardparity.config.call_kinds import is_skipped
from shardparity.config.settings import Settings


def wants_an_eager_copy(model: nn.Module, is_tiny: bool, settings: Settings) -> bool:
    """Only a tiny model does. Any other has the attention that its user gave it."""
    is_wanted = is_tiny and not (settings.attention or is_skipped("eager", settings.skip_calls))
    return is_wanted and compat.attention_implementation(model) != "eager"


def with_eager_attention(model: Any) -> nn.Module:
    """A copy. Older models choose an attention class as they are built, so such a one is built again."""
    eager: Any = copy_of(model)
    eager.set_attn_implementation("eager")
    if compat.attention_implementation(eager) != "eager":
        tensors = dict(eager.named_parameters(remove_duplicate=False))
        tensors |= dict(eager.named_buffers(remove_duplicate=False))
        with torch.random.fork_rng(devices=[]):
            eager = type(model)._from_config(copy.deepcopy(model.config), attn_implementation="eager")
        for name, tensor in tensors.items():
            path, _, own = name.rpartition(".")
            setattr(eager.get_submodule(path), own, tensor)
        copy_determinism(model, eager)
    result: nn.Module = eager.train(model.training)
    return result
