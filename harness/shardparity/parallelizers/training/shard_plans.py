"""Which rank writes and reads which part of each tensor.

torch's default plans take longer to make and to send than small tensors take to write.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from shardparity.tensors.weights import local

Tensors = dict[str, torch.Tensor]
_Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Where a rank's part begins in the whole tensor, and its shape."""
ALL = "tensors"
"""The one outermost key, since torch inspects and logs each."""


class SavePlanner(DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        super().set_up_planner(state_dict[ALL], storage_meta, is_coordinator)

    def create_local_plan(self) -> SavePlan:
        boxes = _boxes(self.state_dict)
        # An empty part of a tensor that is not empty has nothing to add.
        kept = {name: box for name, box in boxes.items() if all(box[1]) or not self.state_dict[name].numel()}
        return SavePlan([], planner_data=kept)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Of the ranks that hold the same box, the one with the least to write takes it."""
        holders: dict[tuple[str, _Box], list[int]] = defaultdict(list)
        for rank, plan in enumerate(all_plans):
            for key in plan.planner_data.items():
                holders[key].append(rank)
        plans, loads = [SavePlan([], planner_data={}) for _ in all_plans], [0] * len(all_plans)
        for (name, box), ranks in holders.items():
            rank = min(ranks, key=loads.__getitem__)
            plans[rank].planner_data[name] = box
            loads[rank] += math.prod(box[1])
        return plans, Metadata({})


class LoadPlanner(DefaultLoadPlanner):
    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self.state_dict, self.metadata = {name: local(each) for name, each in state_dict[ALL].items()}, metadata
        self._boxes = _boxes(state_dict[ALL])
        self._shapes = {name: each.shape for name, each in state_dict[ALL].items()}

    def create_local_plan(self) -> LoadPlan:
        stored: Any = self.metadata
        reads = []
        for name, box in self._boxes.items():
            entry = stored.state_dict_metadata[name]
            if entry.size != self._shapes[name]:
                raise ValueError(f"it has {name} in the shape {list(entry.size)}, not {list(self._shapes[name])}")
            own = [ChunkStorageMetadata(*map(torch.Size, box))] if all(box[1]) else []
            reads += create_read_items_for_chunk_list(name, entry, own)
        return LoadPlan(reads)

    def lookup_tensor(self, index: Any) -> torch.Tensor:
        tensor: torch.Tensor = self.state_dict[index.fqn]
        return tensor


def _boxes(tensors: Tensors) -> dict[str, _Box]:
    """Worked out once for each layout."""
    layouts: dict[Any, _Box] = {}
    boxes = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            boxes[name] = (0,) * tensor.ndim, tuple(tensor.shape)
            continue
        if (layout := (tensor.shape, tensor.device_mesh, tensor.placements)) not in layouts:
            (chunk,) = tensor.__create_chunk_list__()
            layouts[layout] = tuple(chunk.offsets), tuple(chunk.sizes)
        boxes[name] = layouts[layout]
    return boxes
