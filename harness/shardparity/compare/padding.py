"""Finds the positions of an output that only padding produced, which no later step reads."""

from collections.abc import Mapping
from typing import Any

import torch

# The axis that runs along the tokens, by number of axes: scores, states, and attentions or caches.
_TOKEN_AXIS = {2: 1, 3: 1, 4: 2}


def padded_positions(tensor: torch.Tensor, inputs: Mapping[str, Any], per_token: bool) -> torch.Tensor | None:
    """Errs towards judging: a position counts as padded only if every mask of that shape says so.

    `per_token` says that a matrix holds a score for each token, and not one for each class.
    """
    axis = _TOKEN_AXIS.get(tensor.ndim)
    if axis is None or (tensor.ndim == 2 and not per_token):
        return None
    wanted = (tensor.shape[0], tensor.shape[axis])
    masks = _masks(inputs)
    if type(kept := inputs.get("logits_to_keep")) is int and kept:
        masks += [mask[:, -kept:] for mask in masks]
    fitting = [mask for mask in masks if tuple(mask.shape) == wanted]
    if not fitting:
        return None
    padded = torch.stack(fitting).eq(0).all(0).cpu()
    shape = [size if index in (0, axis) else 1 for index, size in enumerate(tensor.shape)]
    return padded.view(shape) if padded.any() else None


def _masks(inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Each token mask, with multiple choices as rows. A sequence with no mask has no padding."""
    masks = []
    for prefix in ("", "decoder_"):
        ids, mask = inputs.get(f"{prefix}input_ids"), inputs.get(f"{prefix}attention_mask")
        if isinstance(embeds := inputs.get(f"{prefix}inputs_embeds"), torch.Tensor):
            ids = embeds[..., 0]
        if isinstance(ids, torch.Tensor) and ids.ndim > 1:
            # On a cache, the mask spans the earlier tokens too.
            fits = isinstance(mask, torch.Tensor) and mask.shape[:-1] == ids.shape[:-1]
            masks.append((mask if fits and mask is not None else torch.ones_like(ids)).flatten(0, -2).long())
    return masks


def padded_rows(inputs: Mapping[str, Any]) -> torch.Tensor | None:
    masks = [mask.eq(0).any(1).cpu() for mask in _masks(inputs)]
    return torch.stack(masks).any(0) if len({len(mask) for mask in masks}) == 1 else None
