"""Splits a whole model across the tp ranks."""

import warnings
from collections.abc import Sequence
from functools import cached_property, partial

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardparity.catalog.embedding_and_head import Ends, Slot
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.patching import Undo
from shardparity.parallelizers.builtin.tensor import vocabulary
from shardparity.parallelizers.builtin.tensor.lookup import find_blocks
from shardparity.parallelizers.builtin.tensor.own_draws import OwnDraws
from shardparity.parallelizers.builtin.tensor.request import Request
from shardparity.parallelizers.builtin.tensor.shards import Cut, shard
from shardparity.parallelizers.builtin.tensor.split_block import SplitBlock
from shardparity.parallelizers.wrapping import around
from shardparity.system.errors import ParityWarning, some_of

_MOST_RANKS = 256


class TensorSplit:
    """Made from the whole model, before any other split."""

    def __init__(self, model: nn.Module, ends: Ends, taken: Sequence[nn.Module] = ()) -> None:
        """`taken` are the modules that another split has."""
        self._model, found = model, find_blocks(model)
        others = {module for each in taken for module in each.modules()}
        self.blocks = [block for block in found.blocks if block.module not in others]
        self.whole = {
            path: why for path, why in found.whole.items() if model.get_submodule(path) not in others
        } | ends.whole
        self._unused = found.unused
        self._ends = [layer for layer in ends.layers if layer.is_vocabulary]

    @cached_property
    def cuts(self) -> dict[Slot, Cut]:
        cuts = {slot: Cut(axis) for layer in self._ends for slot, axis in layer.axes.items()}
        return cuts | {slot: cut for block in self.blocks for slot, cut in block.cuts.items()}

    def sizes(self) -> list[int]:
        """The degrees that divide every block."""
        return [size for size in range(2, _MOST_RANKS + 1) if not self._obstacle(size)]

    def reason_to_decline(self, size: int) -> str | None:
        if not self.blocks:
            why = next((f"{path} stays whole, since {reason}" for path, reason in self.whole.items()), None)
            return why or "no tensor-parallel policy fits this model; add one with register_policy"
        if obstacle := self._obstacle(size):
            sizes = ", ".join(map(str, self.sizes()))
            return f"tp {size} does not divide {obstacle}; " + (f"tp {sizes} would work" if sizes else "no tp would")
        return None

    def install(self, mesh: DeviceMesh, undo: Undo) -> None:
        ranks, request = Ranks(mesh.get_group()), Request()
        for reason in dict.fromkeys(self.whole.values()):
            paths = [path for path, own in self.whole.items() if own == reason]
            warnings.warn(f"whole on every tp rank, since {reason}: {some_of(paths)}", ParityWarning, stacklevel=2)
        if self._unused:
            warnings.warn(
                f"registered policies that fit nothing here: {some_of(self._unused)}", ParityWarning, stacklevel=2
            )
        shard(self._model, self.cuts, mesh, undo)
        draws = OwnDraws(ranks)
        for block in self.blocks:
            SplitBlock(block, ranks, request, draws).install(undo)
        for layer in self._ends:
            project = partial(vocabulary.project, layer, ranks, request)
            undo.callback(around(layer.module, partial(vocabulary.embed, layer, ranks) if layer.is_table else project))
        request.follow(self._model, undo)

    def _obstacle(self, size: int) -> str | None:
        return next(filter(None, (block.obstacle(size) for block in self.blocks)), None)
