"""The order of a rank's work under each schedule of torch.distributed.pipelining.

Those schedules exchange tensors of fixed shapes, and tapes have none. So each is run once on stages that only note what
they are told to do.
"""

from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.distributed import pipelining

from shardparity.config.plan import Schedule
from shardparity.system.errors import UsageError

_SCHEDULES: dict[Schedule, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class Action(NamedTuple):
    kind: Literal["forward", "backward", "input gradients", "weight gradients"]
    stage: int
    microbatch: int


@cache
def order_of(schedule: Schedule, rank: int, ranks: int, stages: int, microbatches: int) -> tuple[Action, ...]:
    noted: list[Action] = []
    own = [_NotingStage(noted, stage, stages, ranks) for stage in range(rank, stages, ranks)]
    # With fewer micro-batches than stages, 1F1B never gets past its warm-up, which is GPipe.
    kind = _SCHEDULES["gpipe" if schedule == "1f1b" and microbatches < stages else schedule]
    try:
        runner = kind(own if stages > ranks else own[0], microbatches, loss_fn=lambda *_: torch.zeros(()))
    except ValueError:
        raise UsageError(
            f"the {schedule} schedule cannot take {microbatches} micro-batches; give it a multiple of {ranks}"
        ) from None
    with torch.enable_grad():
        runner.step(target=torch.zeros(microbatches), return_outputs=False)
    return tuple(noted)


class _NotingStage:
    def __init__(self, noted: list[Action], stage: int, stages: int, ranks: int) -> None:
        self._noted, self.stage_index, self.num_stages = noted, stage, stages
        self.group_size, self.group_rank = ranks, stage % ranks
        self.is_first, self.is_last = stage == 0, stage == stages - 1
        self.device, self.submod = torch.device("cpu"), nn.Identity()
        self.args_recv_info: dict[int, Any] = {0: ()}
        self.act_send_info: dict[int, Any] = {}

    def forward_one_chunk(self, microbatch: int, *_: Any, **__: Any) -> None:
        self._noted.append(Action("forward", self.stage_index, microbatch))

    def backward_one_chunk(self, microbatch: int, *_: Any, full_backward: bool = True, **__: Any) -> None:
        self._noted.append(Action("backward" if full_backward else "input gradients", self.stage_index, microbatch))

    def backward_weight_one_chunk(self, microbatch: int, *_: Any, **__: Any) -> None:
        self._noted.append(Action("weight gradients", self.stage_index, microbatch))

    def __getattr__(self, name: str) -> Any:
        """There is nothing to prepare, send, receive or scale."""
        return lambda *_, **__: []
