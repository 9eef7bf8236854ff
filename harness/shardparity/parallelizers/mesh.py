"""The device mesh of a plan."""

import os
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardparity.core.errors import UsageError
from shardparity.core.plan import Plan

# Every new process group leaks threads, so a mesh lives as long as the world that it was cut from.
_MESHES: WeakKeyDictionary[dist.ProcessGroup, dict[str, DeviceMesh]] = WeakKeyDictionary()


def mesh_for(plan: Plan, device: torch.device) -> DeviceMesh | None:
    """Collective: every rank must call it."""
    if not plan.degrees:
        return None
    world = dist.group.WORLD
    if world is None or dist.get_world_size() != plan.world_size:
        present = dist.get_world_size() if world else 1
        raise UsageError(
            f"the plan {plan} needs {plan.world_size} ranks and there {'is' if present == 1 else 'are'} {present}; "
            f"start the script with torchrun --nproc-per-node {plan.world_size}"
        )
    meshes, degrees = _MESHES.setdefault(world, {}), plan.degrees
    key = f"{device.type} {degrees}"
    if key not in meshes:
        # Left alone, torch would pick NCCL, which refuses ranks that share a device.
        on_gloo = dist.get_backend() == "gloo" and device.type != "cpu"
        meshes[key] = init_device_mesh(
            device.type,
            tuple(degrees.values()),
            mesh_dim_names=tuple(degrees),
            backend_override=dict.fromkeys(degrees, "gloo") if on_gloo else None,
        )
    return meshes[key]


def join_world(model_device: torch.device) -> torch.device:
    """Joins torchrun's ranks unless the script already has, and returns this rank's device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not dist.is_initialized() and "RANK" in os.environ:
        enough = torch.accelerator.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if accelerator and enough:
            torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
        dist.init_process_group(dist.get_default_backend_for_device(accelerator) if accelerator and enough else "gloo")
    if model_device.type == "cpu" and accelerator and dist.is_initialized() and dist.get_backend() != "gloo":
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return model_device
