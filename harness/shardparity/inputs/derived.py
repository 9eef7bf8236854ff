"""Other arrangements of a batch's text: packed for training, and as prompts."""

import torch

from shardparity.inputs.batch import IGNORED, Arguments

_PROMPT_LENGTHS = (6, 3, 5, 4, 2)


def packed(inputs: Arguments) -> Arguments:
    """Each row as two texts end to end, which only their positions keep apart."""
    ids = inputs["input_ids"]
    rows, length = ids.shape
    second = (torch.arange(rows, device=ids.device)[:, None] % max(1, length - 3)) + 2
    steps = torch.arange(length, device=ids.device)
    positions = torch.where(steps < second, steps, steps - second)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}


def first_tokens(inputs: Arguments) -> Arguments:
    """The shortest text that a causal model has a loss for."""
    ids = inputs["input_ids"][:1, :2].contiguous()
    return {"input_ids": ids, "labels": ids}


def prompts(inputs: Arguments, pad: int) -> Arguments:
    """What a model generates from. A decoder alone gets the start of each text, padded on the left."""
    if "decoder_input_ids" in inputs:
        wanted = ("input_ids", "input_features", "input_values", "attention_mask")
        return {name: inputs[name] for name in wanted if name in inputs}
    ids = inputs["input_ids"]
    real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    texts = [row[kept][: _PROMPT_LENGTHS[index % 5]] for index, (row, kept) in enumerate(zip(ids, real, strict=True))]
    longest = max(map(len, texts))

    def left_padded(row: torch.Tensor, value: int) -> torch.Tensor:
        return torch.cat([row.new_full([longest - len(row)], value), row])

    return {
        "input_ids": torch.stack([left_padded(text, pad) for text in texts]),
        "attention_mask": torch.stack([left_padded(torch.ones_like(text), 0) for text in texts]),
    }
