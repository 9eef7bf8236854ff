"""What `shardparity doctor` tries."""

import torch
import torch.distributed as dist

from shardparity.config.plan import Plan
from shardparity.parallelizers.mesh import mesh_for
from shardparity.workers.devices import find_devices


def back_ends() -> dict[str, bool]:
    return {
        name: dist.is_backend_available(name) for name in dist.Backend.backend_list if name not in ("undefined", "fake")
    }


def free_device_bytes(device: str) -> float | None:
    return find_devices(device).free_bytes()


def collective(device: str) -> tuple[str, str, bool]:
    """This rank's device, its back end, and whether a sum and a gather came out right."""
    rank, size = dist.get_rank(), dist.get_world_size()
    place = find_devices(device).claim(rank)
    mesh = mesh_for(Plan(dp=size), place)
    group = mesh.get_group() if mesh else None
    total, parts = torch.full([4], rank + 1.0, device=place), [torch.zeros(1, device=place) for _ in range(size)]
    dist.all_reduce(total, group=group)
    dist.all_gather(parts, torch.full([1], float(rank), device=place), group=group)
    is_right = total.tolist() == [size * (size + 1) / 2] * 4 and torch.cat(parts).tolist() == list(range(size))
    return str(place), str(dist.get_backend()), is_right
