"""What a model is trained on in a check."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shardparity.compare.padding import padded_positions
from shardparity.system.errors import UnsupportedError
from shardparity.tensors.contents import MASK_MAGNITUDE
from shardparity.tensors.host import full_tensor


def objective(output: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """The model's own loss. Without one, a mean over the rows that every float output counts in."""
    if output is None:
        raise UnsupportedError(
            "this pipeline answers on its last stage alone, so it can be trained by a trainer() only"
        )
    if (loss := loss_in(output, inputs)) is not None:
        return full_tensor(loss).sum()
    fields = output if isinstance(output, Mapping) else {"": output}
    # Tuples within an output are hidden states, attentions and memories, which are not always there.
    tensors = [each for each in fields.values() if _is_float(each)] or filter(_is_float, tree_leaves(output))
    floats = [full_tensor(each) for each in tensors]
    return torch.stack([_score(tensor, inputs) for tensor in floats if tensor.numel()]).sum()


def loss_in(output: Any, inputs: Mapping[str, Any]) -> torch.Tensor | None:
    if inputs.get("return_dict") is False and isinstance(output, tuple):
        return next((first for first in output[:1] if _is_float(first) and not first.ndim), None)
    loss = output.get("loss") if isinstance(output, Mapping) else None
    return loss if isinstance(loss, torch.Tensor) else None


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _score(tensor: torch.Tensor, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Uneven across the features, since a final norm makes their plain sum and their square constant."""
    values = torch.atleast_2d(tensor.float())
    pattern = torch.arange(values.shape[-1], device=values.device).float().cos()
    # Masks that were written into scores would outweigh all else.
    distances = (torch.where(values.abs() > MASK_MAGNITUDE, pattern, values) - pattern).square()
    if (padded := padded_positions(values, inputs, per_token=False)) is not None:
        distances = distances.masked_fill(padded.to(values.device), 0)
    return torch.sum(distances).div(len(values) * values.shape[-1])
