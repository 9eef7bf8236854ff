"""What the libraries that split a model have done to it. None of them is imported here."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..pieces import Local, Region, UnjudgeableError

# By class, the attribute that holds the module within.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "_FabricModule": "_forward_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
# These prepare the inputs or the precision first, so the call is recorded within them.
OUTER_WRAPPERS = ("DistributedDataParallel", "DeepSpeedEngine", "_FabricModule")
_TENSOR_PARALLEL = ("torch.distributed.tensor", "transformers.distributed", "transformers.integrations.tensor_parallel")
_FOREIGN = (*_TENSOR_PARALLEL, "torch.distributed.", "torch._C._distributed", "deepspeed.", "wandb.")


def is_a(value: Any, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(value).__mro__)


def inner(module: nn.Module) -> nn.Module | None:
    """Of a wrapper."""
    attribute = next((_WRAPPERS[base.__name__] for base in type(module).__mro__ if base.__name__ in _WRAPPERS), None)
    return getattr(module, attribute) if attribute else None


def unwrapped(module: nn.Module) -> nn.Module:
    return module if (within := inner(module)) is None else unwrapped(within)


def plain_class(module: nn.Module) -> type:
    """FSDP2 puts a class of its own in front."""
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__module__.startswith("torch.distributed") else type(module)


def home(value: Any) -> str:
    """The module whose code this is, whatever `functools.wraps` says."""
    if isinstance(value, functools.partial):
        return home(value.func)
    if isinstance(value, type):
        return str(value.__module__)
    if type(value).__name__ == "method":
        return home(value.__func__ if isinstance(value.__self__, nn.Module) else value.__self__)
    if type(value).__name__ == "function":
        within = vars(value).get("_torchdynamo_orig_callable")
        return str(value.__globals__.get("__name__")) if within is None else home(within)
    return str(type(value).__module__)


def is_foreign(value: Any) -> bool:
    """Whether it serves a split, and is no part of the model."""
    return home(value).startswith(_FOREIGN)


def fsdp_weights(module: nn.Module) -> Iterator[Any]:
    """FSDP2's own objects for the weights that it shards in this module."""
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()  # type: ignore[operator]
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            yield from group.fsdp_params


def has_tensor_parallel_hooks(module: nn.Module) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), vars(module).get("forward")]
    return any(home(hook).startswith(_TENSOR_PARALLEL) for hook in hooks)


def peers(weight: Any, skipped_axes: int) -> set[int]:
    """The ranks that differ from this one only on the later axes of a DTensor's mesh."""
    mesh = weight.device_mesh
    return set(mesh.mesh[tuple(mesh.get_coordinate()[:skipped_axes])].reshape(-1).tolist())


def whole_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def local(tensor: Any) -> Local:
    if hasattr(tensor, "ds_tensor"):
        return _of_zero_3(tensor)
    tensor = tensor.detach()
    if hasattr(tensor, "placements"):
        return _of_dtensor(tensor)
    if is_a(tensor, "AsyncCollectiveTensor"):
        tensor = tensor.trigger_wait()
    if type(tensor) is not torch.Tensor or tensor.is_complex() or tensor.is_meta:
        raise UnjudgeableError(f"a tensor is a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}")
    return Local(tensor.to_dense(), Region.whole(tensor.shape))


def zero_3_region(weight: Any) -> Region:
    size, shape = weight.ds_tensor.ds_numel, whole_shape(weight)
    start = min(size * dist.get_rank(weight.ds_process_group), math.prod(shape))
    return Region.flat(shape, start, min(size, math.prod(shape) - start))


def _of_zero_3(weight: Any) -> Local:
    region = zero_3_region(weight)
    if weight.ds_tensor.numel() < region.numel:
        raise UnjudgeableError("DeepSpeed keeps the weights on disk")
    return Local(weight.ds_tensor.detach()[: region.numel].view(region.sizes), region)


def _of_dtensor(tensor: Any) -> Local:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    values, mesh = local(tensor._local_tensor).values, tensor.device_mesh
    sizes, starts = compute_local_shape_and_global_offset(tensor.shape, mesh, tensor.placements)
    partial = [axis for axis, placement in enumerate(tensor.placements) if placement.is_partial()]
    place = tuple(slice(None) if axis in partial else at for axis, at in enumerate(mesh.get_coordinate()))
    for axis in partial:
        values = values / mesh.size(axis) if tensor.placements[axis].reduce_op == "avg" else values
    addends = tuple(mesh.mesh[place].reshape(-1).tolist()) if partial else ()
    return Local(values.reshape(sizes), Region(tuple(tensor.shape), tuple(starts), tuple(sizes)), addends)
