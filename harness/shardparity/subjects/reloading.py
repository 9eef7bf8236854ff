"""A model's way through a folder, for a parallelizer that splits as it loads.

The reference goes the same way, unsplit, so that what loading alone does is not blamed on the split.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardparity import compat
from shardparity.catalog.copying import move
from shardparity.catalog.determinism import copy_determinism
from shardparity.compare.precision import cast
from shardparity.parallelizers.training.merged import pretrained_within
from shardparity.system.errors import UnavailableError, UnsupportedError, one_line, some_of
from shardparity.tensors.weights import plain_name


def load_like(model: Any, load: Callable[..., nn.Module]) -> nn.Module:
    """`load` takes the settings for `from_pretrained`. What it returns is then treated as `model` had been."""
    loaded = load(dtype=model.dtype, attn_implementation=compat.attention_implementation(model))
    within = pretrained_within(loaded) or loaded
    copy_determinism(model, within)
    compat.name_like(model, within)
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    for name, weight in within.named_parameters():
        if plain_name(name) in frozen:
            weight.requires_grad_(False)
    return loaded.train(model.training)


def reloaded(model: Any) -> nn.Module:
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedError("the parallelizer loads from a folder, and only a transformers model saves to one")
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_pretrained(folder)
            return load_whole(model, Path(folder))
        except UnavailableError:
            raise
        except Exception as error:
            raise UnavailableError(f"saving and loading fails without any split: {one_line(error, 200)}") from error


def changed_by_loading(model: Any) -> dict[str, torch.Tensor]:
    """A plain load may overwrite part of a checkpoint, and a split one leave it be. Neither is the split's fault."""
    before = model.state_dict()
    after = reloaded(model).state_dict()
    return {name: value for name, value in after.items() if not torch.equal(value.to(before[name]), before[name])}


def load_whole(model: Any, folder: Path) -> nn.Module:
    return load_like(model, partial(_from_pretrained, model, folder))


def _from_pretrained(model: Any, folder: Path, **settings: Any) -> nn.Module:
    # A load draws numbers for whatever it initializes.
    with torch.random.fork_rng(devices=[]):
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True, **settings)
    if lost := sorted(report["missing_keys"]):
        raise UnavailableError(f"saving and loading loses weights without any split: {some_of(lost)}")
    for weight in loaded.parameters():
        # They may be mapped from the file, which is about to go.
        weight.data = weight.data.clone()
    # Weights that a class keeps in float32 are wider than a narrow dtype, but must not stay narrower than float64.
    return move(cast(loaded, torch.float64) if model.dtype == torch.float64 else loaded, model.device)
