"""Rows and lengths for a split that takes only the multiples of some number."""

import torch

from shardparity.inputs import reshaping
from shardparity.inputs.batch import Batch


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def round_down(count: int, multiple: int) -> int:
    """Never to nothing."""
    return max(multiple, count // multiple * multiple)


def lengthened(batch: Batch, tokens: reshaping.Tokens, multiple: int) -> Batch:
    """Each row ends as it did: with tokens, or with padding."""
    for prefix in ("", "decoder_"):
        ids = batch.inputs.get(f"{prefix}input_ids")
        if ids is not None and ids.shape[-1] % multiple:
            mask = batch.inputs.get(f"{prefix}attention_mask", torch.ones_like(ids)).flatten(0, -2).long()
            places = torch.arange(round_up(ids.shape[-1], multiple)).clamp(max=ids.shape[-1] - 1)
            batch = reshaping.rearranged(batch, prefix, mask[:, places], tokens)
    return batch
