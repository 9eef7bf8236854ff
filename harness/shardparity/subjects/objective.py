"""What a model is trained on in a check."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardparity.catalog.own_inputs import OwnLoss
from shardparity.compare.padding import padded_positions
from shardparity.system.errors import OutputError, UnsupportedError, UsageError
from shardparity.tensors.calling import Target
from shardparity.tensors.contents import MASK_MAGNITUDE
from shardparity.tensors.host import full_tensor


def objective(output: Any, inputs: Mapping[str, Any], own_loss: OwnLoss | None = None) -> torch.Tensor:
    """The user's loss, or the model's own. Without either, a mean over the rows that every float output counts in."""
    if output is None:
        raise UnsupportedError(
            "this pipeline answers on its last stage alone, so it can be trained by a trainer() only"
        )
    if own_loss and (targets := [value for name, value in inputs.items() if isinstance(name, Target)]):
        whole = tree_map_only(DTensor, full_tensor, output) if DTensor in map(type, tree_leaves(output)) else output
        return _one_number(own_loss(whole, *targets))
    if (loss := loss_in(output, inputs)) is not None:
        return full_tensor(loss).sum()
    fields = output if isinstance(output, Mapping) else {"": output}
    # Tuples within an output are hidden states, attentions and memories, which are not always there.
    tensors = [each for each in fields.values() if _is_float(each)] or filter(_is_float, tree_leaves(output))
    if not (scores := [_score(each, inputs) for each in map(full_tensor, tensors) if each.numel()]):
        raise OutputError("it returns no float values, so there is nothing to differentiate")
    return torch.stack(scores).sum()


def loss_in(output: Any, inputs: Mapping[str, Any]) -> torch.Tensor | None:
    if inputs.get("return_dict") is False and isinstance(output, tuple):
        # Without labels, a leading number may be a router's loss, which the last layer and the head have no part in.
        is_labelled = any("label" in str(name) or name == "start_positions" for name in inputs)
        return next((first for first in output[:1] if is_labelled and _is_float(first) and not first.ndim), None)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, torch.Tensor) or isinstance(output, Mapping):
        return loss if isinstance(loss, torch.Tensor) else None
    # A plain module returns its loss alone or in a tuple, where further numbers may be further terms.
    parts = output if isinstance(output, tuple | list) else [output]
    numbers = [full_tensor(each) for each in parts if _is_float(each) and not each.ndim]
    return sum(numbers[1:], numbers[0]) if numbers else None


def _one_number(loss: Any) -> torch.Tensor:
    if not (_is_float(loss) and loss.numel() == 1):
        found = (
            f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        )
        raise UsageError(f"the loss function returned {found}; return the mean, as a tensor")
    return torch.sum(loss)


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
