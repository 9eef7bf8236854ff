"""What a split block does around its own `forward`."""

import contextlib
import inspect
import re
from functools import partial
from typing import Any

import torch
from torch.distributed import ReduceOp
from torch.utils._pytree import tree_map_only

from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.patching import Attribute, Undo, using_attributes, using_weights
from shardparity.parallelizers.builtin.tensor.block import Block, attribute
from shardparity.parallelizers.builtin.tensor.layers import SplitLayer, sum_parts
from shardparity.parallelizers.builtin.tensor.own_code import OwnCode, drawing_own_heads, needs_adjusting
from shardparity.parallelizers.builtin.tensor.own_draws import OwnDraws
from shardparity.parallelizers.builtin.tensor.request import Request
from shardparity.parallelizers.builtin.tensor.shards import local_weights
from shardparity.parallelizers.wrapping import Forward, around
from shardparity.tensors.seeding import reseed

_ATTENTION_AXES = 4
# A buffer that follows the range of an activation sees only this rank's part of it.
_EXTREMES = {"min": ReduceOp.MIN, "max": ReduceOp.MAX}
_DROPOUT_OF_WHOLES = "pos_dropout"
_ADDED_TO_SCORES = re.compile("mask|bias|^rel_")


class SplitBlock:
    def __init__(self, block: Block, ranks: Ranks, request: Request, draws: OwnDraws) -> None:
        self._block, self._ranks, self._request, self._draws = block, ranks, request, draws
        self._policy = block.policy
        self._argument_names = list(inspect.signature(block.module.forward).parameters)
        self._whole_sizes: list[Attribute] = []

    def install(self, undo: Undo) -> None:
        block = self._block
        for part in block.parts:
            if part.layer is not None:
                undo.callback(around(part.layer, SplitLayer(part, self._ranks, self._draws)))
        undo.callback(around(block.module, self._forward))
        for path, module in block.module.named_modules():
            if path.endswith(_DROPOUT_OF_WHOLES):
                undo.callback(around(module, self._draws.in_common))
        # Hooks collect attention weights from the child that computes them.
        if block.heads and (child := block.parts[0].name.rpartition(".")[0]):
            undo.callback(around(attribute(block.module, child), self._with_whole_attentions))
        for method, axis in self._policy.mixing.items():
            undo.callback(around(block.module, partial(self._on_all_heads, axis), method))

    def _forward(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        block, ranks = self._block, self._ranks
        if self._policy.is_reseeded and block.module.training:
            # From the ranks' own seeds, since the backward pass sets those again to repeat its dropout.
            seed = torch.tensor(torch.initial_seed() % 2**48, device=next(block.module.parameters()).device)
            reseed(int(ranks.reduce(seed)), seed.device)
        names = [*self._argument_names, *[""] * len(args)]
        args = tuple(self._own_argument(name, value) for name, value in zip(names, args, strict=False))
        kwargs = {name: self._own_argument(name, value) for name, value in kwargs.items()}
        weights = local_weights(block.cuts) | {slot: ranks.fan_out(slot.weight) for slot in block.inner}
        with (
            using_weights(weights),
            using_attributes(self._own_sizes()),
            drawing_own_heads(block, ranks),
            OwnCode(block, ranks, self._draws) if needs_adjusting(block) else contextlib.nullcontext(),
        ):
            try:
                output = self._with_whole_attentions(forward, *args, **kwargs)
            finally:
                self._draws.end()
        for name, buffer in block.module.named_buffers() if block.module.training else ():
            if (extreme := _EXTREMES.get(name.rpartition("_")[2])) is not None:
                buffer.copy_(ranks.reduce(buffer, extreme))
        return sum_parts(output, ranks) if self._policy.summed else output

    def _own_argument(self, name: str, value: Any) -> Any:
        heads, axis = self._block.heads, self._policy.arguments.get(name)
        if name == "position_embeddings" and type(value) in (tuple, list):
            # Rotary angles turn every head, and may be learned.
            return tree_map_only(torch.Tensor, self._ranks.fan_out, value)
        if not isinstance(value, torch.Tensor):
            return value
        if self._policy.summed or name in self._policy.common:
            return self._ranks.fan_out(value)
        if axis is None and value.ndim == _ATTENTION_AXES and value.shape[1] == heads and _ADDED_TO_SCORES.search(name):
            axis = 1
        # The axis may run along the rows as well. A bias that an earlier layer returned is this rank's already.
        if heads and axis is not None and value.ndim > axis and value.shape[axis] % heads == 0:
            return self._ranks.cut(value.unflatten(axis, (-1, heads)), axis + 1).flatten(axis, axis + 1)
        return value

    def _own_sizes(self) -> list[Attribute]:
        """Read at each call, since a model may replace a child as it runs."""
        block, ranks = self._block, self._ranks
        self._whole_sizes = []
        for path in filter(None, (self._policy.heads, *self._policy.divide)):
            if type(value := attribute(block.module, path)) is int:
                owner, _, name = path.rpartition(".")
                self._whole_sizes.append((attribute(block.module, owner) if owner else block.module, name, value))
        sizes = [(owner, name, max(1, value // ranks.size)) for owner, name, value in self._whole_sizes]
        shares_a_head = any(part.heads and part.heads < ranks.size for part in block.parts)
        if block.heads and shares_a_head and hasattr(block.module, "num_key_value_groups"):
            sizes.append((block.module, "num_key_value_groups", block.heads // ranks.size))
        return sizes

    def _with_whole_attentions(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output, heads = forward(*args, **kwargs), self._block.heads
        if not (heads and self._request.wants_attentions):
            return output
        axes = list(self._policy.attention_axes)

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim < _ATTENTION_AXES or not tensor.is_floating_point():
                return tensor
            return self._all_heads(tensor, axes.pop(0) if len(axes) > 1 else axes[0])

        if not isinstance(output, tuple | list):
            return output
        parts = [output[0], *tree_map_only(torch.Tensor, gather, list(output[1:]))]
        return type(output)(*parts) if hasattr(output, "_fields") else type(output)(parts)

    def _on_all_heads(self, axis: int, method: Forward, /, *args: Any) -> torch.Tensor:
        def widen(value: Any) -> Any:
            is_scores = isinstance(value, torch.Tensor) and value.ndim == axis + 3 and value.is_floating_point()
            return self._all_heads(value, axis) if is_scores else value

        with using_attributes(self._whole_sizes):
            own = self._ranks.cut(method(*map(widen, args)), axis)
        # A second attention may follow the first one's row layer.
        self._draws.begin(own.device, self._block.module.training)
        return own

    def _all_heads(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        is_own = tensor.shape[axis] * self._ranks.size == self._block.heads
        return self._ranks.gather(tensor, axis) if is_own else tensor
