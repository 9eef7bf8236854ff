"""What a model runs in: its wrappers, its precision, and the ranks that work together. Never read from the data."""

import inspect
import sys
from typing import Any

import torch
from torch import nn

from ..pieces import UnjudgeableError
from ..records import BATCH_NORM, COMM_HOOK, UNSYNCED, Precision, Record
from . import splits

_UNKNOWN = {
    "FullyShardedDataParallel": "FSDP1",
    "DataParallel": "nn.DataParallel",
    "PipelineModule": "DeepSpeed's pipeline",
}
_COMPRESSED = {"fp16_compress_hook": torch.float16, "bf16_compress_hook": torch.bfloat16}


def name_wrapper(record: Record, label: str) -> None:
    if label not in record.wrappers:
        record.wrappers.append(label)


def note_wrapper(record: Record, wrapper: Any) -> None:
    if splits.is_a(wrapper, "DeepSpeedEngine"):
        name_wrapper(record, f"DeepSpeed ZeRO-{int(wrapper.zero_optimization_stage())}")
    elif splits.is_a(wrapper, "DistributedDataParallel"):
        name_wrapper(record, "DDP")
        (record.remarks.discard if wrapper.require_backward_grad_sync else record.remarks.add)(UNSYNCED)
        if _comm_hooks(wrapper):
            record.remarks.add(COMM_HOOK)


def survey(record: Record, module: nn.Module, wrappers: list[Any]) -> Precision:
    """Raises where the split is of a kind that cannot be followed."""
    weights = list(module.parameters())
    device = getattr(weights[0], "ds_tensor", weights[0]).device.type
    precision = Precision(device, _autocast(module, device), None, set(), torch.get_float32_matmul_precision())
    precision.cudnn_tf32 = bool(torch.backends.cudnn.allow_tf32)
    precision.dtypes |= {weight.dtype for weight in weights if weight.is_floating_point()}
    for wrapper in wrappers:
        precision.dtypes |= {_COMPRESSED[name] for name in _comm_hooks(wrapper) if name in _COMPRESSED}
        precision.dtypes |= {getattr(wrapper, "communication_data_type", None) or precision.coarsest}

    data_axes = {}
    for each in module.modules():
        _require_known(each)
        if isinstance(each, nn.modules.batchnorm._BatchNorm) and each.training:
            record.remarks.add(BATCH_NORM)
        for own in splits.fsdp_weights(each):
            data_axes[id(own.sharded_param)] = own.mesh_info.mesh.ndim
            name_wrapper(record, "FSDP2" if own.mesh_info.mesh.ndim == 1 else "FSDP2 with replicas")
            precision.cast = precision.cast or own.mp_policy.param_dtype
            precision.dtypes |= {own.mp_policy.reduce_dtype or precision.coarsest}
    if any(map(splits.has_tensor_parallel_hooks, module.modules())):
        name_wrapper(record, "tensor parallelism")
    for weight in (each for each in weights if hasattr(each, "placements")):
        if len(together := splits.peers(weight, data_axes.get(id(weight), 0))) > 1:
            name_wrapper(record, "tensor parallelism")
            record.together |= together
    return precision


def _require_known(module: nn.Module) -> None:
    if kind := next((label for name, label in _UNKNOWN.items() if splits.is_a(module, name)), None):
        raise UnjudgeableError(f"the script uses {kind}, which the audit cannot follow")
    if splits.is_foreign(nn.functional.scaled_dot_product_attention):
        raise UnjudgeableError("the script uses context parallelism, which the audit cannot follow")
    if "torch.distributed.pipelining" in sys.modules and _is_in_a_pipeline():
        raise UnjudgeableError("the script uses a pipeline, which the audit cannot follow")


def _is_in_a_pipeline() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining"):
        frame = frame.f_back
    return frame is not None


def _comm_hooks(wrapper: Any) -> list[str]:
    return [getattr(hook, "__name__", "") for hook, _ in vars(wrapper).get("_comm_hooks", ())]


def _autocast(module: nn.Module, device: str) -> torch.dtype | None:
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    # accelerate puts it around the model's `forward`.
    state = vars(splits.unwrapped(module))
    function = getattr(state.get("forward"), "__func__", state.get("forward")) if "_original_forward" in state else None
    while function is not None:
        for value in inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ():
            if isinstance(value, torch.autocast) and value._enabled and value.device == device:
                return value.fast_dtype
        function = getattr(function, "__wrapped__", None)
    return None
