"""The device mesh of a plan."""

import atexit
import os
import time
from functools import cache
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardparity.config.plan import Plan
from shardparity.system.errors import UsageError

# Every new process group leaks threads, so a mesh lives as long as the world that it was cut from.
_MESHES: WeakKeyDictionary[dist.ProcessGroup, dict[str, DeviceMesh]] = WeakKeyDictionary()
_GLOO_GROUPS: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def why_no_mesh(device_type: str) -> str | None:
    """None where torch can build one. It cannot on Apple's GPUs."""
    needed = () if device_type == "cpu" else ("is_initialized", "set_device")
    is_able = all(hasattr(torch.get_device_module(device_type), name) for name in needed)
    return None if is_able else f"torch cannot build a device mesh on {device_type}"


def mesh_for(plan: Plan, device: torch.device) -> DeviceMesh | None:
    """Collective: every rank must call it."""
    if not plan.degrees:
        return None
    if why := why_no_mesh(device.type):
        raise UsageError(f"{why}, and the plan {plan} needs one; use the CPU")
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
        _let_gloo_finish_at_exit()
    return meshes[key]


@cache
def _let_gloo_finish_at_exit() -> None:
    """On any back end, since pipelines and checkpoints add gloo groups beside NCCL's."""
    # Our groups keep gloo's threads past destroy_process_group. One that still waits for the GIL, to free the last
    # collective's tensors, aborts the process when Python ends. torch cannot join them, so they get a turn first.
    atexit.register(time.sleep, 0.2)


def gloo_group_like(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Collective, among the group's ranks."""
    if group not in _GLOO_GROUPS:
        ranks = dist.get_process_group_ranks(group)
        _GLOO_GROUPS[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
    return _GLOO_GROUPS[group]


def join_world(model_device: torch.device) -> torch.device:
    """Joins torchrun's ranks unless the script already has, and returns this rank's device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    accelerator = None if accelerator and why_no_mesh(accelerator.type) else accelerator
    if not dist.is_initialized() and "RANK" in os.environ:
        count = torch.accelerator.device_count() if accelerator else 0
        if enough := count >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
            torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % count)
        dist.init_process_group(dist.get_default_backend_for_device(accelerator) if accelerator and enough else "gloo")
    if model_device.type == "cpu" and accelerator and dist.is_initialized() and dist.get_backend() != "gloo":
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return model_device
