"""How the ranks of a pool find each other."""

import contextlib
import os
import socket
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore
from torch.distributed import distributed_c10d

from shardparity.workers import gloo_race
from shardparity.workers.devices import find_devices, identity_of
from shardparity.workers.staging import stage_through_host

# The main process keeps the time. torch must not give up first, or a hang would be reported as an error.
_NEVER = timedelta(days=20)


def local_store(folder: Path, size: int) -> Store:
    """Local ranks meet through a file and talk over loopback, so no port is open to the network."""
    os.environ.update(LOCAL_RANK=os.environ["SHARDPARITY_WORKER"], LOCAL_WORLD_SIZE=str(size))
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if loopback else ():
        os.environ.setdefault(variable, str(loopback))
    return FileStore(str(folder / "store"), size)


def launchers_store(folder: Path) -> Store:
    """Under a name that is new for each pool."""
    return PrefixStore(
        folder.name, TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    )


def join(store: Store, size: int, device: str) -> None:
    rank, devices = int(os.environ["SHARDPARITY_WORKER"]), find_devices(device)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    own = devices.claim(rank)
    if own.type != "cpu":
        # Libraries and users' code bind the device that this names.
        os.environ["LOCAL_RANK"] = str(own.index)
    # NCCL and its like refuse two ranks on one device.
    store.set(f"device/{rank}", identity_of(own))
    places = {store.get(f"device/{other}") for other in range(size)}
    backend = "gloo" if len(places) < size else str(dist.get_default_backend_for_device(devices.type))
    if backend == "gloo" and devices.type != "cpu":
        stage_through_host(devices.type)
    gloo_race.avoid()
    # Woken by a message, gloo's thread would take the core from the holder of its lock, and spin on that lock.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A group inherits no timeout from the world, and most are made by a mesh or a parallelizer.
    vars(distributed_c10d).update(default_pg_timeout=_NEVER, default_pg_nccl_timeout=_NEVER)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
