"""The operators that the CPU fallback does not reach, and autocast."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# A part of CUDA's autocast policy, which widens more than the CPU's does.
NARROWED = "linear matmul mm bmm addmm baddbmm conv1d conv2d scaled_dot_product_attention"
WIDENED = "softmax.int log_softmax.int layer_norm pow.Tensor_Scalar rsqrt exp log nll_loss sum sum.dim_IntList"

_aten, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def register():
    for name in ("convolution", "convolution_backward"):
        _aten.impl(name, partial(_on_the_cpu, _operator(name)), "PrivateUse1")
    _aten.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    _aten.impl("histc", _histc, "PrivateUse1")

    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((NARROWED, None), (WIDENED, torch.float32)):
        for name in names.split():
            _aten.impl(name, partial(_autocast, _operator(name), dtype), "AutocastPrivateUse1")


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _on_the_cpu(operator, *args):
    devices = {leaf.device for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices} in {operator}")
    result = operator(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(*devices), result)


def _attention(*args, **kwargs):
    """The CPU's fused kernel, since the plain formula takes minutes at thousands of tokens."""
    operator = _operator("scaled_dot_product_attention")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    drops = kwargs.get("dropout_p") or any(args[4:5])
    if drops or any(type(tensor) is not torch.Tensor for tensor in tensors):
        return operator.decompose(*args, **kwargs)
    return _OneStep.apply(partial(operator, **kwargs), *args)


class _OneStep(torch.autograd.Function):
    """Steps on the CPU would have another thread than the device's, and ranks would order their collectives apart."""

    @staticmethod
    def forward(context, operator, *args):
        context.operator, context.others = operator, [None if torch.is_tensor(each) else each for each in args]
        context.save_for_backward(*(each if torch.is_tensor(each) else None for each in args))
        return _on_the_cpu(operator, *args)

    @staticmethod
    def backward(context, gradient):
        needs, given = context.needs_input_grad[1:], zip(context.saved_tensors, context.others, strict=True)
        args = [other if saved is None else saved.detach().cpu() for saved, other in given]
        wanted = [each.requires_grad_() for each, is_needed in zip(args, needs, strict=True) if is_needed]
        with torch.enable_grad():
            found = iter(torch.autograd.grad(context.operator(*args), wanted, gradient.cpu()))
        return None, *(next(found).to(gradient.device) if is_needed else None for is_needed in needs)


def _histc(tensor, *args, **kwargs):
    """CUDA's takes integers, and the CPU's does not."""
    return torch.histc(tensor.cpu().double(), *args, **kwargs).to(tensor)


def _autocast(operator, dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
        return tensor.to(dtype or torch.get_autocast_dtype("sim")) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return operator(*args, **kwargs)
