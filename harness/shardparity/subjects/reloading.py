"""A model's way through a folder, and what `from_pretrained` does not bring back.

Where a parallelizer splits as it loads, the reference goes the same way, so that the split is not blamed for the load.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardparity import compat
from shardparity.catalog.adapters import is_adapted, is_of_the_adapter
from shardparity.catalog.copying import copy_of, move
from shardparity.catalog.determinism import copy_determinism
from shardparity.compare.precision import cast
from shardparity.parallelizers.training.merged import own_buffers, pretrained_within
from shardparity.system.errors import UnavailableError, UnsupportedError, one_line, some_of
from shardparity.tensors.contents import digest
from shardparity.tensors.weights import plain_name

_PROVENANCE = {"_name_or_path", "architectures", "dtype", "transformers_version", "problem_type", "_from_model_config"}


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


def lost_by_from_pretrained(like: Any, folder: Path, saved: dict[str, Any], must_load: bool = False) -> str:
    try:
        if is_adapted(like):
            return _lost_of_the_adapter(like, folder, saved)
        loaded, report = type(like).from_pretrained(folder, output_loading_info=True)
    except Exception as error:
        if must_load:
            raise
        return f"everything, since it raised {one_line(error)}"
    lost = [name for name, weight in loaded.named_parameters() if {digest(weight)} != saved.get(f"weight of {name}")]
    reported = {name: kind for kind in ("missing", "unexpected") for name in report[f"{kind}_keys"]}
    lost = [name for name in lost if name not in reported] + [f"{name} ({kind})" for name, kind in reported.items()]
    lost += [name for name, each in own_buffers(loaded).items() if {digest(each)} != saved.get(f"buffer {name}")]
    settings = _settings(loaded)
    lost += [name for name, value in _settings(like).items() if settings.get(name) != value]
    lost += [f"the tie of {name}" for name in _tied(like) ^ _tied(loaded)]
    return some_of(sorted(lost))


def _lost_of_the_adapter(like: Any, folder: Path, saved: dict[str, Any]) -> str:
    import peft

    with torch.random.fork_rng(devices=[]):
        loaded = peft.PeftModel.from_pretrained(
            copy_of(like).cpu().unload(), folder, like.active_adapter, torch_device="cpu"
        )
    own = {name: {digest(each)} for name, each in loaded.named_parameters() if is_of_the_adapter(loaded, name)}
    names = (name for name, _ in like.named_parameters() if is_of_the_adapter(like, name))
    return some_of([name for name in names if own.get(name) != saved.get(f"weight of {name}")])


def _settings(model: Any) -> dict[str, str]:
    """Those that are set, since a forward pass fills some in."""
    configs = {name: getattr(model, name, None) for name in ("config", "generation_config")}
    fields = (
        (name, key, value) for name, config in configs.items() if config for key, value in config.to_dict().items()
    )
    return {
        f"{name}.{key}": json.dumps(_without_provenance(value), sort_keys=True, default=str)
        for name, key, value in fields
        if value is not None and key not in _PROVENANCE
    }


def _without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _without_provenance(item) for key, item in value.items() if key not in _PROVENANCE}


def _tied(model: nn.Module) -> set[str]:
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
