"""Finds the first module that goes wrong, by descending from a wrong call into the calls that it made.

Nothing within a call that came out right is looked at, so a split may do as it likes there.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import torch

from shardparity.compare.patterns import Patterns, on_one_rank, patterns_of, sums_up
from shardparity.config.plan import Plan
from shardparity.diagnosis.matching import Match, Runs, best_match, sequence_shard
from shardparity.diagnosis.trace import Call, Episode, Side
from shardparity.results.result import Diagnosis
from shardparity.tensors.mesh import groups_of, lines_along, place_along
from shardparity.tensors.sequences import SequenceShard


class Status(IntEnum):
    UNKNOWN = 0
    RIGHT = 1
    PARTIAL = 2
    """One term of the right sum, as it may be until a later reduction."""
    WRONG = 3


@dataclass(frozen=True)
class Direction:
    entering: Side
    leaving: Side
    sign: int
    is_first: str
    is_given: str


FORWARD = Direction(
    Side.INPUT, Side.OUTPUT, 1, "the first wrong output is that of {}", "the first wrong value is the input of {}"
)
BACKWARD = Direction(
    Side.OUTPUT_GRADIENT,
    Side.INPUT_GRADIENT,
    -1,
    "every output is right, and gradients first go wrong on their way back through {}",
    "every output is right, and the first wrong gradient is the one that reaches {}",
)


@dataclass
class Culprit:
    rank: int
    call: Call
    side: Side
    parent: Call | None


class Descent:
    """Over one episode, as every rank recorded it."""

    def __init__(self, reference: list[Runs], ranks: list[Episode], plan: Plan, dtype: torch.dtype) -> None:
        self._reference, self._ranks, self._plan, self._dtype = reference, ranks, plan, dtype
        self._judged: dict[tuple[Call, Side], tuple[Status, str, Match | None]] = {}
        self._shards = [self._shard_of(rank) for rank in range(len(ranks))]

    def _shard_of(self, rank: int) -> SequenceShard | None:
        plan, own = self._plan, self._ranks[rank]
        places = ((place_along(plan, axis, rank), plan.degrees[axis]) for axis in plan.further_axes)
        return next(filter(None, (sequence_shard(self._reference, own, *place) for place in places)), None)

    def diagnose(self, direction: Direction) -> Diagnosis | None:
        found = (self._among(rank, own.roots, None, direction) for rank, own in enumerate(self._ranks))
        culprit = min(filter(None, found), key=lambda each: self._moment(each, direction), default=None)
        if culprit is None:
            return None
        path, patterns = culprit.call.path, self._patterns(culprit)
        if culprit.side is direction.leaving and not path:
            name = self._judge(culprit.rank, culprit.call, culprit.side)[1]
            what = "output" if name.isdecimal() else name
            message = f"no module's output is wrong, and the model's {what} is: look at its own forward and hooks"
            return Diagnosis(module=path, message=message, patterns=patterns)
        if culprit.side is direction.leaving:
            return Diagnosis(
                module=path, message=f"{direction.is_first.format(path)}, on rank {culprit.rank}", patterns=patterns
            )
        if skipped := self._never_run_before(path) if direction is FORWARD else None:
            return Diagnosis(module=skipped, message=f"no rank ran {skipped}, so the input of {path} is wrong")
        parent = (culprit.parent.path if culprit.parent else "") or "the model"
        message = (
            f"{direction.is_given.format(path or 'the model')}, on rank {culprit.rank}: "
            f"look at the code of {parent} around it, and at what passes between the ranks there"
        )
        return Diagnosis(module=path, message=message, patterns=patterns)

    def _among(self, rank: int, calls: list[Call], parent: Call | None, direction: Direction) -> Culprit | None:
        """The first culprit in these calls. A term of a sum is to blame if the sum is then never taken."""
        unsummed: Call | None = None
        ordered = calls if parent is None else calls[:: direction.sign]
        for call in (call for call in ordered if not self._stands_in(rank, call, direction)):
            leaving = self._status(rank, call, direction.leaving)
            if leaving is Status.RIGHT:
                unsummed = None
                continue
            entering = self._status(rank, call, direction.entering)
            if entering is Status.WRONG and self._is_right_on_another_stage(rank, call, direction.entering):
                entering = Status.UNKNOWN
            if leaving is Status.PARTIAL:
                unsummed = unsummed if unsummed and entering is Status.PARTIAL else call
            elif unsummed and entering >= Status.PARTIAL:
                return self._origin(rank, unsummed, parent, direction)
            elif entering is Status.WRONG and (parent or leaving is Status.WRONG):
                return Culprit(rank, call, direction.entering, parent)
            elif inner := self._among(rank, call.children, call, direction):
                return inner
            elif leaving is Status.WRONG:
                return Culprit(rank, call, direction.leaving, parent)
        return self._origin(rank, unsummed, parent, direction) if unsummed and not parent else None

    def _origin(self, rank: int, call: Call, parent: Call | None, direction: Direction) -> Culprit:
        """The innermost call that turns a right value into one term of a sum."""
        inner = [
            child
            for child in call.children
            if self._status(rank, child, direction.leaving) is Status.PARTIAL
            and self._status(rank, child, direction.entering) is not Status.PARTIAL
        ]
        if len(inner) == 1:
            return self._origin(rank, inner[0], call, direction)
        return Culprit(rank, call, direction.leaving, parent)

    def _stands_in(self, rank: int, call: Call, direction: Direction) -> bool:
        """A stage may run a module only for form's sake, while another stage computes it."""
        if call.is_hollow:
            return True
        if self._plan.pp == 1 or self._status(rank, call, direction.leaving) is not Status.WRONG:
            return False
        if all(tensor.isnan().all() for tensor in call.tensors.values()):
            return True
        return bool(call.path) and self._is_right_on_another_stage(rank, call, direction.leaving)

    def _is_right_on_another_stage(self, rank: int, call: Call, side: Side) -> bool:
        lines = lines_along(self._plan, "pp") if self._plan.pp > 1 else []
        peers = (peer for line in lines if rank in line for peer in self._peers(call, line))
        return any(not peer.is_hollow and self._status(other, peer, side) is Status.RIGHT for other, peer in peers)

    def _status(self, rank: int, call: Call, side: Side) -> Status:
        return self._judge(rank, call, side)[0]

    def _judge(self, rank: int, call: Call, side: Side) -> tuple[Status, str, Match | None]:
        """For the worst of the tensors on that side, and among equals the largest."""
        if (call, side) not in self._judged:
            judged = [self._judge_tensor(rank, call, key) for key in call.tensors if key[0] is side]
            self._judged[call, side] = max(
                judged,
                key=lambda each: (each[0], each[2].own.numel() if each[2] else 0),
                default=(Status.UNKNOWN, "", None),
            )
        return self._judged[call, side]

    def _judge_tensor(self, rank: int, call: Call, key: tuple[Side, str]) -> tuple[Status, str, Match | None]:
        versions = [call.tensors[key] / scale for scale in self._scales(key[0])]
        match = best_match(self._reference, call.path, key, versions, self._dtype, self._shards[rank])
        if match is None or self._is_a_stages_own(call, key):
            return Status.UNKNOWN, key[1], None
        if match.standard.accepts(match.own):
            return Status.RIGHT, key[1], match
        is_term = any(sums_up(match.standard, parts) for parts in self._groups(rank, call, key))
        return Status.PARTIAL if is_term else Status.WRONG, key[1], match

    def _is_a_stages_own(self, call: Call, key: tuple[Side, str]) -> bool:
        """A model that was cut down to a stage returns hidden states in place of its output."""
        wholes = (root.tensors[key] for root in self._reference[0].plain.roots if key in root.tensors)
        is_a_stage = self._plan.pp > 1 and not call.path
        return is_a_stage and all(whole.shape[-1:] != call.tensors[key].shape[-1:] for whole in wholes)

    def _scales(self, side: Side) -> set[int]:
        """Where ranks average their gradients, each first scales its own up by their number."""
        plan = self._plan
        further = math.prod(plan.degrees[axis] for axis in plan.further_axes)
        return {1} if side in (Side.INPUT, Side.OUTPUT) else {1, plan.replicas, plan.replicas * further}

    def _groups(self, rank: int, call: Call, key: tuple[Side, str]) -> Iterator[list[torch.Tensor]]:
        for ranks in groups_of(self._plan, rank):
            for scale in self._scales(key[0]):
                yield [peer.tensors[key] / scale for _, peer in self._peers(call, ranks) if key in peer.tensors]

    def _peers(self, call: Call, ranks: list[int]) -> Iterator[tuple[int, Call]]:
        for rank in ranks:
            for peer in self._ranks[rank].calls.get(call.path, [])[call.number : call.number + 1]:
                yield rank, peer

    def _moment(self, culprit: Culprit, direction: Direction) -> tuple[int, int]:
        """When the reference comes to that place, which orders the culprits of different stages."""
        first = self._reference[0].plain.calls[culprit.call.path][0]
        at_start = culprit.side in (Side.INPUT, Side.INPUT_GRADIENT)
        return culprit.call.number, direction.sign * (first.start if at_start else first.end)

    def _never_run_before(self, path: str) -> str | None:
        plain = self._reference[0].plain
        start = plain.calls[path][0].start
        earlier = (calls[0] for calls in plain.calls.values() if 0 < calls[0].end < start)
        last = max(earlier, key=lambda call: call.end, default=None)
        if last is None or any(not call.is_hollow for own in self._ranks for call in own.calls.get(last.path, ())):
            return None
        return last.path

    def _patterns(self, culprit: Culprit) -> Patterns:
        rank, call, side = culprit.rank, culprit.call, culprit.side
        _, name, match = self._judge(rank, call, side)
        peers = [
            (other, peer) for other, peer in self._peers(call, list(range(len(self._ranks)))) if not peer.is_hollow
        ]
        statuses = {other: self._status(other, peer, side) for other, peer in peers}
        right = [other for other, status in statuses.items() if status is Status.RIGHT]
        found = on_one_rank((other for other, status in statuses.items() if status > Status.RIGHT), right)
        if match:
            found |= patterns_of(match.standard, match.wanted, match.own, self._groups(rank, call, (side, name)))
        return found
