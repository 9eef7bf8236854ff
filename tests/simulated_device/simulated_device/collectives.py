"""The back end `simccl`. Like NCCL, it takes only tensors on the rank's own device, and only one rank a device."""

from functools import cache, partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from simulated_device import runtime


def register():
    dist.Backend.register_backend("simccl", _create, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = "simccl"


def _create(store, rank, size, timeout):
    store.set(f"device of {rank}", runtime.get_device_properties().uuid)
    if len({store.get(f"device of {other}") for other in range(size)}) < size:
        raise RuntimeError("simccl error: duplicate device detected")
    _take_over_collectives()
    return dist.ProcessGroupGloo(store, rank, size, timeout)


@cache
def _take_over_collectives():
    from shardparity.workers.staging import COLLECTIVES, on_host

    library = torch.library.Library("c10d", "IMPL")
    for name in COLLECTIVES.split():
        library.impl(name, partial(_collective, on_host, name), "PrivateUse1", allow_override=True)
    return library


def _collective(on_host, name, *args, **kwargs):
    own = torch.device("sim", runtime.current_device())
    devices = {leaf.device for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
    if name != "barrier" and devices != {own}:
        raise RuntimeError(f"simccl error: {name} got tensors on {devices}, and this rank has {own}")
    return on_host(name, *(_for_the_host(each) if _is_group(each) else each for each in args), **kwargs)


def _is_group(argument):
    return isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup"


def _for_the_host(group):
    return _group_around(dist.ProcessGroup.unbox(group)._get_backend(torch.device("sim")))


@cache
def _group_around(gloo):
    """The real group serves no CPU tensor. This one does, over the same connections."""
    group, kind = dist.ProcessGroup(dist.HashStore(), gloo.rank(), gloo.size()), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, gloo)
    group._set_default_backend(kind)
    return group.boxed()
