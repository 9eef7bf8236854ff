"""The dtype that `from_pretrained` gives each buffer. Rotary frequencies, for one, stay in float32."""

import contextlib
import copy
import re
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

Place = tuple[nn.Module, str]


def loaded_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[Place, torch.dtype]:
    """For the floating buffers of the transformers models within `model`, had they been loaded in `dtype`."""
    found: dict[Place, torch.dtype] = {}
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel):
            places = {name: place for name, place in _floating(owner).items() if place not in found}
            dtypes = _as_loaded(owner, dtype) if places else {}
            found |= {place: dtypes[name] for name, place in places.items() if name in dtypes}
    return found


def _floating(model: nn.Module) -> dict[str, Place]:
    """Without batch norms: every weight is narrowed, and their statistics cannot be wider than their weights."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        if not isinstance(module, nn.modules.batchnorm._BatchNorm)
        for name, buffer in module._buffers.items()
        if buffer is not None and buffer.is_floating_point()
    }


def _as_loaded(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """A load keeps the dtype that the constructor chose, but for saved buffers that the class wants in float32."""
    if (empty := _empty_like(model, dtype)) is None:
        return {}
    patterns = [*(getattr(empty, "_keep_in_fp32_modules_strict", None) or ())]
    patterns += (getattr(empty, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else ()
    wide = {name for name in empty.state_dict() if any(re.search(each.replace("*", ".*"), name) for each in patterns)}
    buffers = empty.named_buffers(remove_duplicate=False)
    return {name: torch.float32 if name in wide else buffer.dtype for name, buffer in buffers}


def _empty_like(model: Any, dtype: torch.dtype) -> nn.Module | None:
    """A user's subclass may take more than a config, and then the class that it extends stands in."""
    kinds: tuple[Any, ...] = type(model).__mro__
    for kind in kinds:
        if issubclass(kind, PreTrainedModel):
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.device("meta"):
                empty: nn.Module = kind._from_config(
                    copy.deepcopy(model.config), attn_implementation="eager", dtype=dtype
                )
                return empty
    return None
