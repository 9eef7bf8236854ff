"""A parallelizer that breaks for a night, and a device that computes badly."""

import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import splits


def split(model, mesh):
    is_broken = os.environ.get("FAULT_IN") == type(model).__name__
    return (splits.bias_twice if is_broken else splits.rows)(model, mesh)


def hungry(model, mesh):
    if type(model).__name__ == "BertModel":
        raise torch.OutOfMemoryError("out of memory. Tried to allocate 2 TiB")
    return splits.rows(model, mesh)


def hanging(model, mesh):
    if type(model).__name__ == "BertModel" and mesh.get_local_rank() == 1:
        os.read(os.pipe()[0], 1)
    return splits.rows(model, mesh)


class Sound(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Rounding(TorchDispatchMode):
    """Quietly rounds the inputs of float32 matrix products to bfloat16."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm") and args[-1].dtype == torch.float32:
            args = [each.bfloat16().float() for each in args]
        return func(*args, **(kwargs or {}))


class Broken(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ == "addmm":
            raise RuntimeError("an illegal memory access")
        return func(*args, **(kwargs or {}))
