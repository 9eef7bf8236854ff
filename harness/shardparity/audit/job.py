"""The records of all ranks together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from .pieces import Local, Piece, Region, Store, UnjudgeableError, are_same, measured
from .records import Backward, Call, Pieces, Record, Update

ByRank = Sequence[Pieces]


class Job:
    def __init__(self, records: list[Record], store: Store) -> None:
        self.records, self.store = records, store
        self.replicas = sorted({tuple(sorted(record.together)) for record in records})
        """Each is the ranks that compute the same samples."""
        count = min(len(record.updates) for record in records)
        self.steps = [Step(self, [record.updates[index] for record in records]) for index in range(count)]
        in_the_loss = {name for record in records for each in record.passes for name in each.direct}
        self.loose = set().union(*(record.loose for record in records)) - in_the_loss
        """The optimizers' tensors that are in no module and no loss, such as master copies."""
        self.remarks = set().union(*(record.remarks for record in records))
        self.wrappers = list(dict.fromkeys(label for record in records for label in record.wrappers))
        self.no_replay = next((record.no_replay for record in records if record.no_replay), "")

    @cached_property
    def is_split_by_hand(self) -> bool:
        """Plain weights that differ between ranks may then be shards, and no replicas."""
        if not any(record.communicates for record in self.records):
            return False
        starts = [record.start for record in self.records]
        differs = any(self.disagreements(starts)) or any(each.keys() != starts[0].keys() for each in starts)
        shapes = {tuple(piece.region.shape for piece in each.values()) for each in starts}
        return differs or len(shapes) > 1

    def require_known_layout(self) -> None:
        if self.is_split_by_hand:
            raise UnjudgeableError(
                "the model runs collectives of its own over plain weights, so which ranks are replicas is unknown; "
                "`shardparity check --parallelizer` tests such a split"
            )

    def calls(self) -> Iterator[Call]:
        return (call for record in self.records for call in record.calls)

    def complete(self, held: ByRank, name: str, rank: int) -> Piece | None:
        """A rank's piece, with the other ranks' added where it is a partial sum."""
        if (piece := held[rank].get(name)) is None or not piece.addends:
            return piece
        parts = [held[other][name] for other in piece.addends]
        total = replace(piece, sample=torch.stack([part.sample for part in parts]).sum(0), addends=())
        if not piece.digest and piece.region.numel > len(piece.sample):
            return replace(total, norm=math.nan, rounded_norm=math.nan)
        values = Local(torch.stack([self.store.get(part) for part in parts]).sum(0), piece.region)
        return replace(measured(values, 2), digest=self.store.put(values, keep=True).digest)

    def pieces(self, held: ByRank, name: str, rank: int) -> list[Piece]:
        """One for each region: the rank's own, or else that of the nearest rank that has it."""
        found: dict[Region, Piece] = {}
        for other in sorted(
            range(len(held)), key=lambda each: (each not in self.records[rank].together, abs(each - rank))
        ):
            if (piece := self.complete(held, name, other)) and piece.region.numel:
                found.setdefault(piece.region, piece)
                if piece.region.is_whole:
                    break
        return sorted(found.values(), key=lambda piece: piece.region.starts)

    def whole(self, pieces: list[Piece], get: Callable[[Piece], torch.Tensor] | None = None) -> torch.Tensor:
        """What no rank has is zero."""
        get, first = get or self.store.get, pieces[0]
        if first.region.is_whole:
            return get(first).view(first.region.shape)
        whole = torch.zeros(first.region.shape, dtype=first.sample.dtype)
        for piece in pieces:
            piece.region.of(whole).copy_(get(piece))
        return whole

    def disagreements(self, held: ByRank) -> Iterator[tuple[str, int, int]]:
        """Each tensor of which two ranks hold the same region with other bits, and those ranks."""
        for name in dict.fromkeys(name for own in held for name in own):
            firsts: dict[Region, tuple[int, Piece]] = {}
            for rank in range(len(held)):
                if piece := self.complete(held, name, rank):
                    other, first = firsts.setdefault(piece.region, (rank, piece))
                    if not are_equal(first, piece):
                        yield name, other, rank
                        break


def are_equal(one: Piece, other: Piece) -> bool:
    if one.digest and other.digest:
        return one.digest == other.digest
    return are_same(one.sample, other.sample)


@dataclass(frozen=True)
class Pass:
    """One backward pass of one replica."""

    replica: int
    rank: int
    number: int
    """In its rank's record."""
    place: int
    """In its step."""


@dataclass(eq=False)
class Step:
    job: Job
    updates: list[Update]

    @property
    def number(self) -> int:
        return self.updates[0].number

    def numbers(self, rank: int) -> list[int]:
        """Of a rank's backward passes. One that is tried and erased before the first step alone is a warm-up."""
        update, later = self.updates[rank], [each for each in self.job.records[rank].updates if each.number > 1]
        is_warm_up = update.number == 1 and later and not any(each.erased for each in later)
        return [number for number in update.passes if not (is_warm_up and number in update.erased)]

    @cached_property
    def passes(self) -> list[Pass]:
        return [
            Pass(replica, ranks[0], number, place)
            for replica, ranks in enumerate(self.job.replicas)
            for place, number in enumerate(self.numbers(ranks[0]))
        ]

    def backward(self, each: Pass) -> Backward:
        return self.job.records[each.rank].passes[each.number]

    def calls(self, each: Pass) -> dict[int, Call]:
        return {number: self.job.records[each.rank].calls[number] for number in sorted(self.backward(each).cotangents)}

    @property
    def accumulation(self) -> int:
        return max((each.place + 1 for each in self.passes), default=0)

    @cached_property
    def precision(self) -> torch.dtype:
        """The coarsest that went into the gradients."""
        dtypes = {call.precision.coarsest for each in self.passes for call in self.calls(each).values()}
        dtypes |= {piece.sample.dtype for update in self.updates for piece in update.raw.values()}
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
