"""Turns whole weights into DTensors, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from shardparity.catalog.embedding_and_head import Slot
from shardparity.parallelizers.builtin.patching import Undo, put_weight, refill, slots_of
from shardparity.tensors.weights import laid_out_like


@dataclass(frozen=True)
class Cut:
    axis: int
    parts: int = 1
    """How many projections lie end to end on that axis. A rank gets its share of each."""

    @property
    def placement(self) -> Any:
        return Shard(self.axis) if self.parts == 1 else _StridedShard(self.axis, split_factor=self.parts)


def shard(model: nn.Module, cuts: Mapping[Slot, Cut], mesh: DeviceMesh, undo: Undo) -> None:
    """Weights of other pipeline stages are absent, and are passed over."""
    wanted = {slot.weight: cut for slot, cut in cuts.items() if slot.weight is not None}
    emptied: list[tuple[nn.Parameter, list[Slot]]] = []
    undo.callback(refill, emptied)
    for weight, slots in slots_of(model).items():
        if weight in wanted:
            spread = distribute_tensor(weight.detach(), mesh, [wanted[weight].placement], src_data_rank=None)
            # A shard may be a view, which would keep the whole weight alive.
            put_weight(slots, nn.Parameter(laid_out_like(spread, spread.to_local().clone()), weight.requires_grad))
            weight.data, weight.grad = weight.new_empty(0), None
            emptied.append((weight, slots))


def local_weights(slots: Iterable[Slot]) -> dict[Slot, torch.Tensor]:
    return {slot: slot.weight.to_local() for slot in slots if isinstance(slot.weight, DTensor)}
