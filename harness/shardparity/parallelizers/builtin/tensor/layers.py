"""What a split layer does around its own `forward`."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from shardparity.catalog.embedding_and_head import Slot
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.patching import first_of, using_attributes, using_weights, with_first
from shardparity.parallelizers.builtin.tensor.block import Part
from shardparity.parallelizers.builtin.tensor.own_draws import OwnDraws
from shardparity.parallelizers.builtin.tensor.policy import ROW_ROLES
from shardparity.parallelizers.builtin.tensor.shards import local_weights
from shardparity.parallelizers.wrapping import Forward


class SplitLayer:
    def __init__(self, part: Part, ranks: Ranks, draws: OwnDraws) -> None:
        self._part, self._ranks, self._draws = part, ranks, draws
        self._layer: Any = part.layer
        self._features = 1 if hasattr(self._layer, "out_channels") else -1

    def __call__(self, forward: Forward, states: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        compute = self._row if self._part.role in ROW_ROLES else self._column
        with using_weights(local_weights(self._part.cuts)):
            output = compute(lambda own: forward(own, *args, **kwargs), states)
        if self._part.role in ("row", "scattered"):
            self._draws.end()
        elif self._part.role != "gathered":
            self._draws.begin(states.device, self._layer.training)
        return output

    def _column(self, forward: Forward, states: torch.Tensor) -> Any:
        ranks, layer, part = self._ranks, self._layer, self._part
        sizes = [(layer, "nf", layer.weight.shape[1])] if isinstance(layer, Conv1D) else []
        if getattr(layer, "groups", 1) > 1:
            sizes.append((layer, "groups", layer.groups // ranks.size))
            states = ranks.cut(states, self._features)
        else:
            states = ranks.fan_out(states)
        with using_attributes(sizes):
            output = forward(states)
        result = first_of(output)
        if part.role == "gathered":
            result = ranks.gather(result, self._features)
        elif part.heads and part.heads < ranks.size:
            # Each rank holds a piece of a head, and needs the whole of the one that its queries attend to.
            heads = ranks.fan_out(ranks.gather(result, -1, part.width)).chunk(part.heads, -1)
            result = heads[ranks.rank * part.heads // ranks.size].contiguous()
        return with_first(output, result)

    def _row(self, forward: Forward, states: torch.Tensor) -> Any:
        ranks, role, slot = self._ranks, self._part.role, Slot(self._layer, "bias")
        bias = slot.weight
        with using_weights({} if bias is None else {slot: torch.zeros_like(bias)}):
            output = forward(ranks.cut(states, -1) if role == "scattered" else states)
        result = sum_parts(first_of(output), ranks, bias)
        return with_first(output, ranks.cut(result, -1) if role == "row_then_cut" else result)


def sum_parts(part: torch.Tensor, ranks: Ranks, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Summed in float32 at least, as a matrix product is within one device, and with the bias added once."""
    total = ranks.sum(part.to(torch.promote_types(part.dtype, torch.float32)))
    return (total if bias is None else total + bias).to(part.dtype)
