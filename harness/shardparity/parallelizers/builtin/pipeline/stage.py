"""A stage for the schedules of torch.distributed.pipelining that carries tapes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from shardparity.parallelizers.builtin.wire import Parcel, Wire

Work = Callable[[int, Any], Any]
"""From a micro-batch's number and what the previous stage made of it, to what this stage makes of it."""


class TapeStage(PipelineStage):
    """PipelineStage fixes its shapes when it is built. Here a header announces them for each micro-batch,
    so that uneven batches, changing lengths and growing caches need no new stage.
    """

    def __init__(self, wire: Wire, microbatches: int) -> None:
        # Stating some shape keeps the schedule from running the model once more to infer one.
        nominal = (torch.zeros(1, device=wire.device),)
        super().__init__(nn.Identity(), wire.stage, wire.stages, wire.device, nominal, nominal, group=wire.group)
        self._wire = wire
        self._schedule = ScheduleGPipe(self, microbatches, scale_grads=False)
        self._work: Work | None = None
        self._arriving: dict[int, Parcel] = {}
        self._made: dict[int, Any] = {}
        self._announcing: list[Any] = []

    def run(self, work: Work) -> list[Any]:
        """What the last stage made of each micro-batch. Empty on the others."""
        self._work = work
        try:
            self._schedule.step(return_outputs=False)
            for announcement in self._announcing:
                announcement.wait()
            return list(self._made.values())
        finally:
            self._work, self._made, self._announcing = None, {}, []

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_first:
            return []
        parcel = self._arriving[fwd_chunk_id] = self._wire.expect(self.stage_index - 1)
        return self._transfers(dist.irecv, parcel, self.stage_index - 1)

    def forward_one_chunk(self, fwd_chunk_id: int, *_: Any, **__: Any) -> None:
        assert self._work is not None
        received = None if self.is_first else self._wire.unwrap(self._arriving.pop(fwd_chunk_id))
        self._made[fwd_chunk_id] = self._work(fwd_chunk_id, received)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        parcel = self._wire.wrap(self._made.pop(fwd_chunk_id))
        self._announcing += self._wire.announce(parcel, self.stage_index + 1)
        return self._transfers(dist.isend, parcel, self.stage_index + 1)

    def _transfers(self, operation: Any, parcel: Parcel, stage: int) -> list[dist.P2POp]:
        return [dist.P2POp(operation, buffer, self._wire.peer(stage), self.group) for buffer in parcel.payload]
