"""For a model that splices an image or a sound into its text: a placeholder token for each of the features."""

import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shardparity.inputs.batch import Arguments, Batch, Request
from shardparity.inputs.text import token_id

_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "image_embeds_position_mask")
COUNT = "placeholders"
"""Under this name a form may say how many it needs, where the model has no tower to ask."""
_SPLICED_AFTER = 2
# Where a mask marks the places, any token can hold them.
_POSITION_MASK, _ANY_TOKEN = "image_embeds_position_mask", 4
_STARTS = ("vision_start_token_id", "image_start_token_id", "image_start_id")
_ENDS = ("vision_end_token_id", "image_end_token_id", "image_end_id")
_OF_PLAIN_TEXT = ("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id")


def placeholder(request: Request, modality: str) -> int | None:
    if modality == "image" and request.takes(_POSITION_MASK):
        return _ANY_TOKEN
    kinds = (modality, "video" if modality == "image" else f"{modality}_prompt")
    return token_id(request, *_names_for(*kinds)) if request.takes("input_ids") else None


def _names_for(*kinds: str) -> list[str]:
    return [f"{kind}_token_{word}" for kind in kinds for word in ("id", "index")]


def marks_of_modalities(request: Request) -> list[int]:
    """The tokens that stand for an image or a sound, or enclose one."""
    names = (*_names_for("image", "video", "audio", "audio_prompt"), *_STARTS, *_ENDS)
    return sorted({each for name in names if (each := token_id(request, name)) is not None})


@torch.no_grad()
def count_features(request: Request, modality: str, inputs: Arguments) -> int:
    """For each row. The model's own tower says, since every family merges and pools in its own way."""
    if request.recipe.placeholders:
        return request.recipe.placeholders
    if count := request.setting("num_query_tokens"):
        return int(count) * (inputs["pixel_values"].shape[1] if inputs["pixel_values"].ndim > 4 else 1)
    if count := inputs.get(COUNT) or request.setting("latent_query_num"):
        return int(count)
    encode = _method(request, f"get_{modality}_features")
    # A tower that reads the text cannot be asked before the text is made.
    if encode is None or (modality == "audio" and "input_ids" in inspect.signature(encode).parameters):
        return _encoded_length(request, inputs) if modality == "audio" else 1
    takes, weight = inspect.signature(encode).parameters, next(request.model.parameters())
    given = {key: value for key, value in inputs.items() if key in takes or request.takes(key)}
    features: Any = encode(**Batch(given).to(weight.device, weight.dtype).inputs)
    outputs = (getattr(features, name, None) for name in ("pooler_output", "last_hidden_state"))
    pooled = next((each for each in outputs if each is not None), features)
    tensors = [leaf for leaf in tree_leaves(pooled) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    return sum(tensor.numel() // tensor.shape[-1] for tensor in tensors) // request.rows


def _encoded_length(request: Request, inputs: Arguments) -> int:
    """From the arithmetic that an encoder or a codec has for its own masks."""
    measure = _method(request, "get_encoded_length") or _method(request, "_get_feat_extract_output_lengths")
    if measure is None or "padding_mask" not in inputs:
        return 1
    return int(tree_leaves(measure(inputs["padding_mask"][:1].sum(1)))[-1])


def _method(request: Request, name: str) -> Any:
    return next((getattr(module, name) for module in request.model.modules() if hasattr(module, name)), None)


def without_marks(request: Request, tokens: Arguments) -> Arguments:
    """A stray placeholder in the text or its padding would upset the count, as may any token that the config names."""
    named = {value for name, value in vars(request.config).items() if name.endswith("_id") and type(value) is int}
    marks: list[int | None] = [*named - {token_id(request, name) for name in _OF_PLAIN_TEXT}]
    marks += [placeholder(request, "image"), placeholder(request, "audio")]
    marks += [token_id(request, name) for name in (*_STARTS, *_ENDS)]
    ids = tokens["input_ids"]
    is_mark = torch.isin(ids, torch.tensor([mark for mark in marks if mark is not None]))
    return tokens | {"input_ids": ids.masked_fill(is_mark, ids[~is_mark][0])}


def spliced(request: Request, tokens: Arguments, modality: str, count: int) -> Arguments:
    """After the first tokens of each row, so that text lies on both sides."""
    token = placeholder(request, modality)
    start = token_id(request, *_STARTS) if modality == "image" else None
    end = token_id(request, *_ENDS) if modality == "image" else None
    ids = torch.tensor([each for each in (start, *[token] * count, end) if each is not None])
    is_image = torch.tensor([int(each == token and modality == "image") for each in ids.tolist()])
    pieces = dict(zip(_BY_TOKEN, (ids, torch.ones_like(ids), is_image, is_image, is_image), strict=True))
    places = (tokens["attention_mask"].argmax(1) + _SPLICED_AFTER).tolist()

    def splice(name: str) -> torch.Tensor:
        before = tokens[name] if name in tokens and name != "token_type_ids" else torch.zeros_like(tokens["input_ids"])
        return torch.stack(
            [torch.cat([row[:at], pieces[name], row[at:]]) for row, at in zip(before, places, strict=True)]
        )

    return tokens | {name: splice(name) for name in _BY_TOKEN}
