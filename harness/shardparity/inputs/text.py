"""Token ids, for a model that has no tokenizer, and the arguments that go with any tokens."""

from typing import Any

import torch

from shardparity.cases.spec import Task
from shardparity.catalog.shrinking.rotary import is_dynamic
from shardparity.inputs.batch import Arguments, Request, ragged_mask

CHOICES = 3
TARGET_LENGTH = 7
# For a model that reads characters, and so has no vocabulary.
_CODE_POINTS = 256
MARKS_OF_OTHER_MODALITIES = [
    f"{modality}{part}_token_{word}"
    for modality in ("image", "video", "audio", "vision")
    for part in ("", "_start", "_end")
    for word in ("id", "index")
]


def source_tokens(request: Request) -> Arguments:
    choices = CHOICES if request.task is Task.MULTIPLE_CHOICE else 1
    limit = request.setting("max_position_embeddings", default=-1)
    length = request.recipe.length + request.extra_length
    is_open = limit < 0 or is_dynamic(request.setting("rope_parameters", "rope_scaling"))
    length = length if is_open else min(length, max(2, limit - 2))
    mask = ragged_mask(request.rows * choices, length, left_padding=True)
    ids = _tokens(request, "source", mask, request.setting("src_vocab_size", "vocab_size", default=_CODE_POINTS))
    return {"input_ids": ids, "attention_mask": mask}


def target_tokens(request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids that a decoder is to produce, and their mask."""
    mask = ragged_mask(request.rows, TARGET_LENGTH + request.extra_length).flip(0)
    return _tokens(request, "target", mask, target_vocabulary(request)), mask


def target_vocabulary(request: Request) -> int:
    return int(request.setting("tgt_vocab_size", "decoder_vocab_size", "vocab_size"))


def decoder_inputs(request: Request, targets: torch.Tensor, mask: torch.Tensor) -> Arguments:
    start = token_id(request, "decoder_start_token_id", "bos_token_id", "pad_token_id") or 0
    ids = torch.cat([torch.full_like(targets[:, :1], start), targets[:, :-1]], dim=1)
    if request.task is Task.SEQUENCE_CLASSIFICATION:
        # These heads read the decoder at the source's end token, and shift the source themselves.
        return {}
    return {"decoder_input_ids": ids.masked_fill(mask == 0, pad_id(request)), "decoder_attention_mask": mask}


def companions(request: Request, tokens: Arguments) -> Arguments:
    """Further arguments with one entry for each token, where the model takes them."""
    mask = tokens["attention_mask"]
    rows, length = mask.shape
    place = (mask.cumsum(1) - 1).clamp(min=0)
    second_half = (place * 2 >= mask.sum(1, keepdim=True)).long() * mask
    extra: Arguments = {}
    if sizes := request.setting("type_vocab_sizes"):
        cells = [request.integers(f"type {n}", 0, min(size, 3), rows, length) for n, size in enumerate(sizes)]
        extra["token_type_ids"] = torch.stack([second_half] + [cell * second_half for cell in cells[1:]], dim=-1)
    elif "token_type_ids" not in tokens and request.setting("type_vocab_size", default=2) > 1:
        extra["token_type_ids"] = second_half
    if request.setting("n_langs", default=1) > 1:
        extra["langs"] = second_half
    extra["global_attention_mask"] = ((place == 0) | (place == 2)).long() * mask
    extra["mm_token_type_ids"] = torch.zeros_like(mask)
    if request.takes("bbox"):
        half = request.setting("max_2d_position_embeddings", default=1000) // 2
        corner, size = request.integers("boxes", 0, half, 2, rows, length, 2)
        extra["bbox"] = torch.cat([corner, corner + size], dim=-1)
    if request.takes("entity_ids"):
        extra |= _entities(request, rows, length)
    return extra


def token_id(request: Request, *names: str) -> int | None:
    value: Any = request.setting(*names)
    first = (value[0] if value else None) if isinstance(value, list) else value
    # A config that was shrunk by hand often keeps ids that its vocabulary no longer has.
    return first if first is not None and 0 <= first < request.setting("vocab_size", default=first + 1) else None


def pad_id(request: Request) -> int:
    return token_id(request, "pad_token_id", "eos_token_id") or 0


def _tokens(request: Request, purpose: str, mask: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """Ordinary tokens, including those at the edges of any shard, with one end token closing each row."""
    names = ("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", *MARKS_OF_OTHER_MODALITIES)
    special = {token_id(request, name) for name in names}
    ordinary = torch.tensor([token for token in range(vocabulary) if token not in special])
    ids = ordinary[request.integers(purpose, 0, len(ordinary), *mask.shape)]

    last = mask.cumsum(1).argmax(1)
    free = mask.bool() & (torch.arange(mask.shape[1]) != last[:, None])
    edges = [token for token in shard_edges(vocabulary) if token not in special]
    places = free.nonzero()[torch.randperm(int(free.sum()), generator=request.generator(f"{purpose} edges"))]
    for (row, column), token in zip(places.tolist(), edges, strict=False):
        ids[row, column] = token

    end = token_id(request, "eos_token_id")
    if end is not None and end < vocabulary:
        ids[torch.arange(len(ids)), last] = end
    return ids.masked_fill(mask == 0, pad_id(request))


def shard_edges(vocabulary: int) -> list[int]:
    """The ids on either side of each cut into 2, 4 or 3 shards, whichever way the cut is rounded."""
    edges = [vocabulary - 1, 0]
    for shards in (2, 4, 3):
        for index in range(1, shards):
            for cut in (index * -(-vocabulary // shards), index * (vocabulary // shards)):
                edges += [cut - 1, cut]
    return [edge for edge in dict.fromkeys(edges) if 0 <= edge < vocabulary]


def _entities(request: Request, rows: int, length: int) -> Arguments:
    count = 3
    starts = request.integers("entity places", 0, length - 1, rows, count)
    # -1 pads the list of tokens that an entity covers.
    positions = torch.stack([starts, starts + 1, torch.full_like(starts, -1)], dim=-1)
    mask = ragged_mask(rows, count)
    ids = request.integers("entities", 1, request.setting("entity_vocab_size"), rows, count)
    return {"entity_ids": ids * mask, "entity_attention_mask": mask, "entity_position_ids": positions}
