"""Whether a model's answer depends on an image or a sound. Many take one without complaint, and then drop it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shardparity.inputs.batch import Arguments, Request

CONTENTS = {
    "image": ("pixel_values", "pixel_values_videos", "image_patches", "image_pixel_values", "flattened_patches"),
    "audio": (
        "input_features",
        "input_values",
        "audio_mel",
        "audio_input_ids",
        "audio_input_features",
        "audio_prompt_latents",
    ),
}
"""The arguments that hold a modality itself, as against its masks and sizes."""
_ANSWERS = ("logits", "last_hidden_state")


def with_other_contents(request: Request, arguments: Arguments, modality: str) -> Arguments:
    """Noise in place of pixels or sound. Codes stay within their range, in another order."""

    def other(name: str, value: torch.Tensor) -> torch.Tensor:
        if not value.is_floating_point():
            return value.flatten().roll(1).view_as(value)
        # Whole numbers among floats may be indices, such as a patch's line and column.
        is_index = (value == value.round()).flatten(0, -2).all(0)
        return torch.where(is_index, value, request.normal(f"other {name}", *value.shape).to(value))

    return arguments | {name: other(name, arguments[name]) for name in CONTENTS[modality] if name in arguments}


def is_same_answer(output: Any, other: Any) -> bool:
    ours, theirs = _answer(output), _answer(other)
    # A model without weights has no values to compare.
    return not any(each.is_meta for each in ours) and all(map(torch.equal, ours, theirs))


def _answer(output: Any) -> list[torch.Tensor]:
    """A tower's features may be returned beside the logits, without having reached them."""
    fields = output if isinstance(output, Mapping) else {}
    main = next((fields[name] for name in _ANSWERS if name in fields), output)
    return [leaf for leaf in tree_leaves(main) if isinstance(leaf, torch.Tensor)]
