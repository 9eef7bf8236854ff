"""Embeddings and heads that are split by vocabulary. The last rank's part may be shorter, and nothing is padded."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardparity.catalog.embedding_and_head import EndLayer, Slot
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.patching import first_of, using_weights, with_first
from shardparity.parallelizers.builtin.rows import look_up, require_known, take_ids
from shardparity.parallelizers.builtin.tensor.logits import SplitLogits
from shardparity.parallelizers.builtin.tensor.request import Request
from shardparity.parallelizers.builtin.tensor.shards import local_weights
from shardparity.parallelizers.wrapping import Forward


def embed(layer: EndLayer, ranks: Ranks, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    ids, args, kwargs = take_ids(args, kwargs)
    rows = len(layer.matrix)
    require_known(ids, rows)
    own = _own_weights(layer, ranks)
    output = look_up(layer, lambda shifted: forward(shifted, *args, **kwargs), ids, ranks.share(rows), own)
    return with_first(output, ranks.sum(first_of(output)))


def project(layer: EndLayer, ranks: Ranks, request: Request, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    # On a pipeline stage that holds some of the slices, the matrix is shorter than the vocabulary.
    rows = len(layer.matrix)
    args, kwargs = tree_map_only(torch.Tensor, ranks.fan_out, (args, kwargs))
    with using_weights(_own_weights(layer, ranks)):
        part = forward(*args, **kwargs)
    if request.wants_loss and rows == layer.rows and ranks.share(rows, ranks.size - 1):
        return SplitLogits.of(part, rows, ranks)
    return ranks.gather(part, -1, rows)


def _own_weights(layer: EndLayer, ranks: Ranks) -> dict[Slot, torch.Tensor]:
    """A weight beside the rows, such as a norm's, sees only this rank's tokens, so its gradient is summed."""
    others = (Slot.at(layer.module, name) for name, _ in layer.module.named_parameters())
    return {slot: ranks.fan_out(slot.weight) for slot in others if slot not in layer.axes} | local_weights(layer.axes)
