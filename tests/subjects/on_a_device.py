"""Splits and jobs for the tests of accelerators."""

import contextlib

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers.integrations import hub_kernels

import splits
from shardparity.ranks import determinism


def fetches_a_kernel(model, mesh):
    """As RWKV and YOSO do on CUDA, whatever USE_HUB_KERNELS says."""
    with contextlib.suppress(Exception):
        hub_kernels.get_kernel("kernels-community/rwkv", version=1)
    return splits.rows(model, mesh)


def swallow_a_bad_index():
    with contextlib.suppress(IndexError):
        torch.ones(2, device="sim")[torch.tensor([5], device="sim")]


def timeouts_of_new_groups():
    groups = dist.new_group(), init_device_mesh("cpu", (2, 1)).get_group(1)
    return [group._get_backend(torch.device("cpu")).options._timeout.days for group in groups]


def attention_gradients_with_a_strict_backward():
    """The gradient without the override and with it, and whether torch was strict in it and after it."""
    name, strict = "_scaled_dot_product_flash_attention_for_cpu_backward", []

    def gradient():
        states = torch.arange(48.0).sin().view(1, 2, 3, 8).requires_grad_()
        attended = torch.nn.functional.scaled_dot_product_attention(states, states, states)
        return torch.autograd.grad(attended.square().sum(), states)[0].tolist()

    def watched(*args, **kwargs):
        strict.append(not torch.is_deterministic_algorithms_warn_only_enabled())
        return kernel.call_boxed(*args, **kwargs)

    torch.use_deterministic_algorithms(True, warn_only=True)
    plain, kernel = gradient(), torch.library.get_kernel(f"aten::{name}", "CPU")
    watcher = torch.library.Library("aten", "IMPL")
    watcher.impl(name, watched, "CPU", with_keyset=True, allow_override=True)
    _override = determinism.run_strictly([name], "CPU")
    return plain, gradient(), [*strict, not torch.is_deterministic_algorithms_warn_only_enabled()]
