"""Writes a split model as one checkpoint that plain `from_pretrained` loads."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardparity import compat
from shardparity.catalog.adapters import base_of, is_adapted, is_of_transformers
from shardparity.system.errors import UsageError
from shardparity.tensors.messages import dumps
from shardparity.tensors.weights import Weights, plain_name, unsplit_name


def pretrained_within(model: nn.Module) -> Any:
    """The transformers model that `model` is or wraps, if there is one."""
    return base_of(_within(model))


def _within(model: nn.Module) -> Any:
    """The transformers or peft model."""
    while not is_of_transformers(model):
        inner = list(model.children())
        if len(inner) != 1 or model._parameters:
            return None
        (model,) = inner
    return model


def mergeable(model: nn.Module, weights: Weights) -> Any:
    """The transformers or peft model whose names the weights go by. A wrapper that is the unsplit model has none."""
    pretrained = _within(model)
    if pretrained is None or pretrained is model:
        return pretrained
    return pretrained if any(plain_name(name) in weights.names for name, _ in pretrained.named_parameters()) else None


def own_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The saved buffers of the modules that this rank runs. Every stage has the others too, but never updates them."""
    saved, found = model.state_dict(keep_vars=True).keys(), {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        weights = model.get_submodule(name.rpartition(".")[0])._parameters
        if name in saved and (not weights or "weight" not in weights or weights["weight"] is not None):
            found[unsplit_name(model, name)] = buffer
    return found


def save_merged(model: nn.Module, weights: Weights, folder: str | Path, **options: Any) -> None:
    """Collective. The first rank writes, and an error of its is raised on all."""
    pretrained = mergeable(model, weights)
    if pretrained is None:
        raise UsageError(f"{type(model).__name__} is no transformers model; save it sharded, or deparallelize() it")
    own = {**weights.whole(weights.held), **{name: buffer.cpu() for name, buffer in own_buffers(model).items()}}
    names = weights.from_every_rank(list(own))
    rank = torch.distributed.get_rank() if weights.distributed else 0
    earlier = {name for held in names[:rank] for name in held}
    sent: Any = [b""] * len(names) if rank == 0 else None
    if weights.distributed:
        torch.distributed.gather_object(dumps({name: own[name] for name in own.keys() - earlier if rank}), sent, dst=0)

    with weights.raising_on_every_rank():
        if rank == 0:
            parts: list[Any] = [own, *map(pickle.loads, sent[1:])]
            _write(pretrained, {name: tensor for part in parts for name, tensor in part.items()}, folder, options)


def _write(pretrained: Any, state: dict[str, torch.Tensor], folder: str | Path, options: dict[str, Any]) -> None:
    if Path(folder).is_file():
        raise UsageError(f"{folder} is a file; give a folder to save the model in")
    plain_class: Any = next(kind for kind in type(pretrained).__mro__ if _is_plain(kind))
    if is_adapted(pretrained):
        plain_class.save_pretrained(pretrained, folder, state_dict=state, save_embedding_layers=False, **options)
        return
    with torch.device("meta"):
        skeleton = plain_class(compat.unsplit_config(pretrained.config))
    skeleton.to(next(tensor.dtype for tensor in state.values() if tensor.is_floating_point()))
    if hasattr(pretrained, "generation_config"):
        skeleton.generation_config = pretrained.generation_config
    aliases = dict(skeleton.named_parameters(remove_duplicate=False))
    by_weight = {aliases[name]: tensor for name, tensor in state.items() if name in aliases}
    tied = {name: by_weight[weight] for name, weight in aliases.items() if weight in by_weight}
    skeleton.save_pretrained(folder, state_dict=tied | state, **options)


def _is_plain(kind: type) -> bool:
    """Not one of the subclasses that splitting makes."""
    is_split = compat.can_be_joined(kind) or hasattr(kind, "reshard")
    return hasattr(kind, "from_pretrained") and not is_split
