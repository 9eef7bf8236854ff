"""Stands in for a float64 run that does not fit: one operation at a time is widened, and its result rounded."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_NAMES = """
    mm addmm bmm baddbmm mv addmv dot convolution convolution_backward sum mean linalg_vector_norm cumsum
    _softmax _softmax_backward_data _safe_softmax _log_softmax _log_softmax_backward_data logsumexp nll_loss_forward
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward embedding_dense_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _ctc_loss _ctc_loss_backward native_batch_norm native_batch_norm_backward _grouped_mm
"""
_SUMS = {getattr(torch.ops.aten, name) for name in _NAMES.split()}


class WideSums(TorchDispatchMode):
    """A long sum loses its small terms in the same way whatever the nudge, so nudged runs miss that error."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in _SUMS or func._schema.is_mutable or not _is_all_float32((args, kwargs)):
            return func(*args, **kwargs)
        wide, kwargs = _cast((args, kwargs), torch.float64)
        name = func.overloadpacket.__name__
        result = (_grouped_mm if name == "_grouped_mm" else func)(*wide, **kwargs)
        # It updates its running statistics, though its schema does not say so.
        for own, updated in zip(args[3:5], wide[3:5], strict=True) if name == "native_batch_norm" else ():
            if own is not None:
                own.copy_(updated)
        return _cast(result, torch.float32)


def _grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None = None, *_: Any, **__: Any) -> torch.Tensor:
    """Each expert's product, which torch has no float64 kernel for. `offs` are the ends of their groups of tokens."""
    if offs is None:
        return a @ b
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if a.ndim == b.ndim:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(a.shape[-2], b.shape[-1])
    for expert, group in enumerate(groups):
        if a.ndim == 2:
            result[group] = a[group] @ b[expert]
        else:
            result[:, group] = a[expert] @ b[:, group]
    return result


def _is_all_float32(arguments: Any) -> bool:
    dtypes = (each.dtype if torch.is_tensor(each) else each for each in tree_leaves(arguments))
    floats = {each for each in dtypes if isinstance(each, torch.dtype) and (each.is_floating_point or each.is_complex)}
    return floats == {torch.float32}


def _cast(values: Any, dtype: torch.dtype) -> Any:
    values = tree_map_only(torch.dtype, lambda each: dtype if each.is_floating_point else each, values)
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, values)
