"""Gives values to a model that was built on the meta device, by the model's own means."""

from typing import Any

import torch
from torch import nn

from shardparity.system.errors import UsageError, refusing, some_of

# As a float, this byte makes NaN.
_UNSET = 0xFF


@torch.no_grad()
def materialize(model: nn.Module) -> None:
    """In place, and keeping ties. What already has values keeps them."""
    before = _tensors(model)
    if not any(each.is_meta for each in before.values()):
        return
    kept = {name: each.clone() for name, each in before.items() if not each.is_meta}
    made = {id(each): _unset_like(each) for each in before.values() if each.is_meta}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: made[id(each)] for name, each in table.items() if id(each) in made})
    with refusing("filling the model from the meta device raised", "its init_weights() must take no arguments"):
        _initialize(model)
    after = _tensors(model)
    for name, values in kept.items():
        after[name].copy_(values)
    if unset := [name for name, each in after.items() if name not in kept and _is_unset(each)]:
        raise UsageError(
            f"the model is on the meta device, and no init_weights() or reset_parameters() sets {some_of(unset)}; "
            "set them there, or build the model on the CPU"
        )


def _initialize(model: Any) -> None:
    """Children first, since a parent's way overrides theirs."""
    for module in reversed(list(model.modules())):
        vars(module).pop("_is_hf_initialized", None)
        for name in ("reset_parameters", "_reset_parameters"):
            getattr(module, name, lambda: None)()
    _outermost_init(model)


def _outermost_init(module: Any) -> None:
    if hasattr(module, "init_weights"):
        module.init_weights()
        return
    for child in module.children():
        _outermost_init(child)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _unset_like(tensor: torch.Tensor) -> Any:
    values = torch.empty(tensor.shape, dtype=tensor.dtype)
    values.reshape(-1).view(torch.uint8).fill_(_UNSET)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.is_floating_point() or tensor.is_complex():
        return tensor.is_meta or bool(tensor.isnan().any())
    return bool(tensor.numel() and (tensor.reshape(-1).view(torch.uint8) == _UNSET).all())
