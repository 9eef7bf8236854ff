"""Gathers small things from every rank in few collectives, since one costs more than a small tensor's bytes."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from shardparity.tensors.host import to_host
from shardparity.tensors.messages import dumps

Item = TypeVar("Item")
_SMALL_ELEMENTS = 2**17
_LENGTH_BYTES, _FIRST_BYTES = 8, 2**15


def from_every_rank(item: Item, group: dist.ProcessGroup | None = None) -> list[Item]:
    """Over gloo, a short message travels with its length, which `all_gather_object` sends ahead."""
    message, size = dumps(item), dist.get_world_size(group)
    if dist.get_backend(group) != "gloo":
        messages = [message] * size
        dist.all_gather_object(messages, message, group)
        return list(map(pickle.loads, messages))
    framed = len(message).to_bytes(_LENGTH_BYTES) + message
    received = _gather_bytes(framed[:_FIRST_BYTES], _FIRST_BYTES, size, group)
    ends = [_LENGTH_BYTES + int.from_bytes(each[:_LENGTH_BYTES]) for each in received]
    if max(ends) > _FIRST_BYTES:
        rests = _gather_bytes(framed[_FIRST_BYTES:], max(ends) - _FIRST_BYTES, size, group)
        received = [first + rest for first, rest in zip(received, rests, strict=True)]
    return [pickle.loads(memoryview(each)[_LENGTH_BYTES:end]) for each, end in zip(received, ends, strict=True)]


def _gather_bytes(own: bytes, length: int, size: int, group: dist.ProcessGroup | None) -> list[bytearray]:
    sent, *received = [bytearray(own).ljust(length), *(bytearray(length) for _ in range(size))]
    parts = [torch.frombuffer(each, dtype=torch.uint8) for each in received]
    dist.all_gather(parts, torch.frombuffer(sent, dtype=torch.uint8), group)
    return received


def all_to_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Collective. What `to_host` gives for each."""
    small = small_ones_whole(tensors)
    return {name: small[name] if name in small else to_host(tensor) for name, tensor in tensors.items()}


@torch.no_grad()
def small_ones_whole(tensors: Mapping[Item, torch.Tensor]) -> dict[Item, torch.Tensor]:
    """Collective. Those that are small DTensors with a plain cut, on the CPU."""
    whole: dict[Item, torch.Tensor] = {}
    by_mesh: dict[Any, dict[Item, DTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if isinstance(tensor, DTensor) and _is_small_and_plainly_cut(tensor):
            by_mesh[tensor.device_mesh][key] = tensor
    for mesh, cut in by_mesh.items():
        own = _joined({key: each.to_local() for key, each in cut.items()})
        ranks = list(map(_taken_apart, from_every_rank(own, mesh.get_group())))
        axes: dict[Item, Any] = {key: each.placements[0] for key, each in cut.items()}
        whole |= {key: torch.cat([rank[key] for rank in ranks], axis.dim) for key, axis in axes.items()}
    return whole


def _is_small_and_plainly_cut(tensor: DTensor) -> bool:
    return [type(each) for each in tensor.placements] == [Shard] and tensor.numel() <= _SMALL_ELEMENTS


_Joined = list[tuple[dict[Any, tuple[int, ...]], list[int], torch.Tensor]]
"""For each dtype: the shapes by key, their sizes, and all the elements."""


def _joined(tensors: Mapping[Any, torch.Tensor]) -> _Joined:
    by_dtype: dict[torch.dtype, dict[Any, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        by_dtype[tensor.dtype][key] = tensor
    return [
        (
            {key: tuple(each.shape) for key, each in alike.items()},
            [each.numel() for each in alike.values()],
            torch.cat([each.reshape(-1) for each in alike.values()]).cpu(),
        )
        for alike in by_dtype.values()
    ]


def _taken_apart(joined: _Joined) -> dict[Any, torch.Tensor]:
    return {
        key: part.view(shape)
        for shapes, sizes, elements in joined
        for (key, shape), part in zip(shapes.items(), elements.split(sizes), strict=True)
    }
