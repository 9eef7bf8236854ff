"""Other arrangements of a batch's text: packed, at far positions, continued on a cache, and as prompts."""

import torch
from torch.nn.utils.rnn import pad_sequence

from shardparity.inputs.batch import IGNORED, Arguments

_PROMPT_LENGTHS = (6, 3, 5, 4, 2)
_FOR_EVERY_STEP = ("logits_to_keep", "output_hidden_states", "output_attentions")


def packed(inputs: Arguments) -> Arguments:
    """Each row as two texts end to end, which only their positions keep apart."""
    ids = inputs["input_ids"]
    rows, length = ids.shape
    second = (torch.arange(rows, device=ids.device)[:, None] % max(1, length - 3)) + 2
    steps = torch.arange(length, device=ids.device)
    positions = torch.where(steps < second, steps, steps - second)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}


def square_mask(ids: torch.Tensor) -> torch.Tensor:
    """True where a token may attend to another. As in a prefix LM, the first few see each other."""
    rows, length = ids.shape
    steps, prefixes = torch.arange(length), torch.arange(rows)[:, None, None, None] + 3
    return (steps <= steps[:, None]) | (steps < prefixes)


def far_positions(ids: torch.Tensor, limit: int) -> torch.Tensor:
    """The first row ends at the limit, the second spans the whole range, and the others cross a power of two."""
    length = ids.shape[-1]
    steps, rows = torch.arange(length), []
    for row in range(ids.numel() // length):
        crossed = 1 << max(0, limit.bit_length() - row)
        start = limit - length if row == 0 else min(max(0, crossed - length // 2), limit - length)
        rows.append(steps * ((limit - 1) // max(1, length - 1)) if row == 1 else start + steps)
    return torch.stack(rows).view(ids.shape)


def continued(inputs: Arguments, count: int) -> Arguments:
    """The arguments that follow `inputs` on their cache, with that many new tokens."""
    prefix = "decoder_" if inputs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"} else ""
    text = f"{prefix}inputs_embeds" if f"{prefix}inputs_embeds" in inputs else f"{prefix}input_ids"
    tokens, mask = inputs[text], inputs.get(f"{prefix}attention_mask")
    step = {name: value for name, value in inputs.items() if prefix or name in _FOR_EVERY_STEP}
    step[text] = tokens[:, (torch.arange(count) + tokens.shape[1] // 3) % tokens.shape[1]]
    if (positions := inputs.get(f"{prefix}position_ids")) is not None and positions.shape == tokens.shape[:2]:
        # They end where the last ones did, since those may be at the model's limit.
        step[f"{prefix}position_ids"] = (positions[:, -1:] + torch.arange(1 - count, 1)).clamp(min=0)
    if mask is not None:
        step[f"{prefix}attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), count)], dim=1)
    return step


def prompts(inputs: Arguments, pad: int, are_short: bool = True, are_even: bool = False) -> Arguments:
    """What a model generates from. A decoder alone gets its texts padded on the left, or only their starts."""
    if "decoder_input_ids" in inputs or "decoder_inputs_embeds" in inputs:
        return {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
    texts = ("input_ids", "inputs_embeds", "attention_mask")
    others = {name: value for name, value in inputs.items() if name not in texts}
    has_others = any(isinstance(value, torch.Tensor) and value.is_floating_point() for value in others.values())
    if not are_short:
        return {name: value for name, value in inputs.items() if has_others or name not in others}
    ids = inputs["input_ids"]
    real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    # Beside a picture or a sound, the text holds their placeholders and stays whole.
    lengths = [None if has_others else _PROMPT_LENGTHS[0 if are_even else row % 5] for row in range(len(ids))]

    def left_padded(values: torch.Tensor, fill: int) -> torch.Tensor:
        rows = [row[kept][:length].flip(0) for row, kept, length in zip(values, real, lengths, strict=True)]
        return pad_sequence(rows, batch_first=True, padding_value=fill).flip(1)

    others = {
        name: left_padded(value, 0) if getattr(value, "shape", None) == ids.shape else value
        for name, value in others.items()
        if has_others
    }
    return {"input_ids": left_padded(ids, pad), "attention_mask": left_padded(torch.ones_like(ids), 0)} | others
