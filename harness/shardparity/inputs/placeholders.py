"""For a model that splices an image or a sound into its text: a placeholder token for each of the features."""

import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shardparity.inputs.batch import Arguments, Batch, Request
from shardparity.inputs.text import token_id

_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_SPLICED_AFTER = 2


def placeholder(request: Request, modality: str) -> int | None:
    kinds = (modality, "video") if modality == "image" else (modality,)
    names = (f"{kind}_token_{word}" for kind in kinds for word in ("id", "index"))
    return token_id(request, *names) if request.takes("input_ids") else None


@torch.no_grad()
def count_features(request: Request, modality: str, inputs: Arguments) -> int:
    """For each row. The model's own tower says, since every family merges and pools in its own way."""
    if request.recipe.placeholders:
        return request.recipe.placeholders
    if count := request.setting("num_query_tokens"):
        return int(count) * (inputs["pixel_values"].shape[1] if inputs["pixel_values"].ndim > 4 else 1)
    name = f"get_{modality}_features"
    encode = next((getattr(module, name) for module in request.model.modules() if hasattr(module, name)), None)
    if encode is None:
        return 1
    takes, weight = inspect.signature(encode).parameters, next(request.model.parameters())
    given = {key: value for key, value in inputs.items() if key in takes or request.takes(key)}
    features: Any = encode(**Batch(given).to(weight.device, weight.dtype).inputs)
    pooled = getattr(features, "pooler_output", features)
    tensors = [leaf for leaf in tree_leaves(pooled) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    return sum(tensor.numel() // tensor.shape[-1] for tensor in tensors) // request.rows


def spliced(request: Request, tokens: Arguments, modality: str, count: int) -> Arguments:
    """After the first tokens of each row, so that text lies on both sides."""
    token = placeholder(request, modality)
    start = token_id(request, "vision_start_token_id", "image_start_token_id") if modality == "image" else None
    end = token_id(request, "vision_end_token_id", "image_end_token_id") if modality == "image" else None
    ids = torch.tensor([each for each in (start, *[token] * count, end) if each is not None])
    is_image = torch.tensor([int(each == token and modality == "image") for each in ids.tolist()])
    pieces = dict(zip(_BY_TOKEN, (ids, torch.ones_like(ids), is_image, is_image), strict=True))
    places = (tokens["attention_mask"].argmax(1) + _SPLICED_AFTER).tolist()

    def splice(name: str) -> torch.Tensor:
        before = tokens[name] if name in tokens and name != "token_type_ids" else torch.zeros_like(tokens["input_ids"])
        return torch.stack(
            [torch.cat([row[:at], pieces[name], row[at:]]) for row, at in zip(before, places, strict=True)]
        )

    return tokens | {name: splice(name) for name in _BY_TOKEN}
