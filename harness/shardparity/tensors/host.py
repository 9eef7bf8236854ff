"""A tensor's whole value on the CPU, on every version of torch that the package accepts."""

from typing import Any
from unittest import mock

import torch
from torch.distributed.tensor import DTensor, _redistribute

from shardparity.tensors.mapping import free_copy

# torch 2.11 finds no plan to gather a fused weight's strided shards. Later versions then take the greedy one.
_LACKS_THE_FALLBACK = not hasattr(_redistribute, "_StridedShardNotDecodableError")
_PLANNER = _redistribute.DTensorRedistributePlanner
_plan_by_graph = _PLANNER.generate_graph_based_transform_infos


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Collective for a DTensor. Any other tensor is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    if not _LACKS_THE_FALLBACK:
        return tensor.full_tensor()
    with mock.patch.object(_PLANNER, _plan_by_graph.__name__, _plan):
        return tensor.full_tensor()


def _plan(planner: Any, source: Any, target: Any, shape: tuple[int, ...]) -> Any:
    try:
        return _plan_by_graph(planner, source, target, shape)
    except ValueError:
        return planner.generate_greedy_transform_infos(source, target)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy of the whole value, which later changes to the model cannot reach."""
    tensor = full_tensor(tensor)
    if tensor.is_meta:
        return tensor.detach()
    if (mapped := free_copy(tensor)) is not None:
        return mapped
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
