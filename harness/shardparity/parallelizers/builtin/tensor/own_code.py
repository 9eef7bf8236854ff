"""Adjusts the few operations in a block's own code that cannot be reached through a layer or an attribute."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.tensor.block import Block, attribute
from shardparity.parallelizers.builtin.tensor.layers import sum_parts
from shardparity.parallelizers.builtin.tensor.own_draws import OwnDraws
from shardparity.parallelizers.wrapping import Forward, around

_RESHAPES = {torch.Tensor.view, torch.Tensor.reshape, torch.reshape}
_PRODUCTS = {torch.einsum, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, F.linear}


def needs_adjusting(block: Block) -> bool:
    return block.policy.reshapes_to_input or block.policy.draws_by_head or bool(_bare_weights(block))


def _bare_weights(block: Block) -> dict[int, str]:
    bare = (part for part in block.parts if part.layer is None and part.role != "weights")
    return {id(slot.weight): part.role for part in bare for slot in part.cuts}


class OwnCode(TorchFunctionMode):
    """Entered once the block has this rank's weights."""

    def __init__(self, block: Block, ranks: Ranks, draws: OwnDraws) -> None:
        super().__init__()
        self._draws = draws
        self._block, self._ranks, self._bare = block, ranks, _bare_weights(block)
        self._widths = {part.width for part in block.parts if part.role == "row"}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        policy, kwargs = self._block.policy, kwargs or {}
        if func in _RESHAPES and policy.reshapes_to_input and len(args) > 1:
            return func(args[0], *self._narrowed(args[0], args[1:]), **kwargs)
        if func is torch.randn and policy.draws_by_head:
            heads, *rest = _sizes(args)
            return self._ranks.cut(func((heads * self._ranks.size, *rest), **kwargs), 0)
        if func in _PRODUCTS and self._bare:
            return self._product(lambda operands: func(*operands, **kwargs), args)
        return func(*args, **kwargs)

    def _narrowed(self, tensor: torch.Tensor, asked: tuple[Any, ...]) -> tuple[Any, ...]:
        sizes = _sizes(asked)
        if sizes and sizes[-1] in self._widths and math.prod(sizes) == tensor.numel() * self._ranks.size:
            return ((*sizes[:-1], sizes[-1] // self._ranks.size),)
        return asked

    def _product(self, multiply: Callable[[Any], torch.Tensor], operands: Any) -> torch.Tensor:
        roles = {self._bare.get(id(operand)) for operand in tree_leaves(operands)}
        if "column" in roles:
            ranks, bare = self._ranks, self._bare
            operands = tree_map_only(torch.Tensor, lambda t: t if id(t) in bare else ranks.fan_out(t), operands)
        product: torch.Tensor = multiply(operands)
        if "row" in roles:
            self._draws.end()
            return sum_parts(product, self._ranks)
        if "column" in roles:
            self._draws.begin(product.device, self._block.module.training)
        return product


def _sizes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arguments[0]) if arguments and isinstance(arguments[0], tuple | list) else arguments


@contextlib.contextmanager
def drawing_own_heads(block: Block, ranks: Ranks) -> Iterator[None]:
    """Draws what the unsplit module would, and keeps this rank's heads."""
    own = ranks.share(block.heads or 0)
    passed_over = own.start

    def draw(method: Forward, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal passed_over
        if "num_heads" in kwargs:
            return method(*args, **kwargs | {"num_heads": block.heads})[own.start : own.stop]
        for _ in range(passed_over):
            method(*args, **kwargs)
        passed_over = 0
        return method(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for path in block.policy.drawing:
            if attribute(block.module, path):
                owner, _, name = path.rpartition(".")
                stack.callback(around(block.module.get_submodule(owner), draw, name))
        yield
