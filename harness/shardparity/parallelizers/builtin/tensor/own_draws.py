"""Dropout between a block's column and row layers acts on this rank's part, which needs a mask of its own."""

import contextlib
from typing import Any

import torch

from shardparity.parallelizers.builtin.agreement import own_random_stream
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.wrapping import Forward
from shardparity.tensors.seeding import reseed


class OwnDraws:
    """The seed comes from the stream that all ranks share, so recomputation repeats it, and they stay in step.

    All blocks of a model share one. Two may be under way at once, and what either's row layer returns is whole.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._stack = contextlib.ExitStack()
        self._device: torch.device | None = None

    def begin(self, device: torch.device, is_training: bool = True) -> None:
        if is_training and self._device is None:
            seed, self._device = int(torch.randint(2**48, ())), device
            self._stack.enter_context(own_random_stream(device))
            reseed(seed + self._ranks.rank, device)

    def end(self) -> None:
        self._stack.close()
        self._device = None

    def in_common(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """For a dropout of something that every rank has whole."""
        device = self._device
        self.end()
        output = forward(*args, **kwargs)
        if device is not None:
            self.begin(device)
        return output
