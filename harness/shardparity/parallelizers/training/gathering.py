"""Makes many DTensors whole at once, since a collective costs more than a small tensor's bytes."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from shardparity.compare.messages import dumps
from shardparity.compare.observation import to_host

_SMALL_ELEMENTS = 2**17


@torch.no_grad()
def all_to_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Collective. What `to_host` gives for each."""
    whole: dict[str, torch.Tensor] = {}
    by_group: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor) and _is_small_and_plainly_cut(tensor):
            by_group[tensor.device_mesh.get_group()][name] = tensor
        else:
            whole[name] = to_host(tensor)
    for group, cut in by_group.items():
        sent = [b""] * group.size()
        dist.all_gather_object(sent, dumps({name: to_host(each.to_local()) for name, each in cut.items()}), group)
        ranks = list(map(pickle.loads, sent))
        whole |= {name: torch.cat([rank[name] for rank in ranks], each.placements[0].dim) for name, each in cut.items()}
    return {name: whole[name] for name in tensors}


def _is_small_and_plainly_cut(tensor: DTensor) -> bool:
    return [type(each) for each in tensor.placements] == [Shard] and tensor.numel() <= _SMALL_ELEMENTS
