"""The ways in which ranks share a sequence out."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

ORDERS = ("contiguous", "zigzag", "striped")


def positions(order: str, length: int, rank: int, ranks: int) -> torch.Tensor:
    """In zigzag order, each rank has an early and a late chunk, which evens out the work of causal attention."""
    every = torch.arange(length)
    if order == "striped":
        return every[rank::ranks]
    if order == "zigzag":
        chunks = every.tensor_split(2 * ranks)
        return torch.cat([chunks[rank], chunks[-1 - rank]])
    return every.tensor_split(ranks)[rank]


@dataclass(frozen=True)
class SequenceShard:
    """One rank's part. A sequence that the ranks do not divide may be padded at its end."""

    length: int
    positions: torch.Tensor

    @property
    def is_real(self) -> torch.Tensor:
        return self.positions < self.length


def possible_shards(own: int, length: int, rank: int, ranks: int) -> Iterator[SequenceShard]:
    """For a rank that has `own` of `length` positions."""
    for padded in {length, own * ranks} if length <= own * ranks < length + 2 * ranks else {length}:
        for order in ORDERS:
            if len(found := positions(order, padded, rank, ranks)) == own:
                yield SequenceShard(length, found)
