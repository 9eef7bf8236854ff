"""Splits and jobs for the tests of accelerators."""

import contextlib
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import _disable_current_modes
from transformers.integrations import hub_kernels

import splits
from shardparity.workers import determinism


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


class Net(nn.Module):
    def __init__(self, habit=""):
        super().__init__()
        self.up, self.down, self.habit = nn.Linear(8, 16), nn.Linear(16, 8, bias=False), habit

    def forward(self, x):
        x = x[:, torch.randperm(8, device=x.device)] if self.habit == "draws" else x
        x = x * torch.empty_like(x).bernoulli_(0.9) if self.habit == "draws" else x
        if self.habit == "draws in a kernel":
            with _disable_current_modes():
                order = torch.randperm(8, device=x.device)
            x = x[:, order]
        with torch.autocast("sim", torch.bfloat16, enabled=self.habit == "autocast"):
            x = self.up(x)
        return self.down(x.to(self.down.weight.dtype).relu())


def net(habit=""):
    with torch.device("sim"):
        return Net(habit), {"x": torch.randn(5, 8)}


def drawing_net():
    return net("draws")


def sealed_net():
    return net("draws in a kernel")


def autocast_net():
    return net("autocast")


def by_hand(model, mesh, way="waits"):
    rank, group = mesh.get_local_rank(), mesh.get_group()
    for layer, name, axis in ((model.up, "weight", 0), (model.up, "bias", 0), (model.down, "weight", 1)):
        setattr(layer, name, nn.Parameter(getattr(layer, name).detach().chunk(2, axis)[rank].clone()))

    def add_up(module, inputs, output):
        total = output.detach().clone()
        if way == "gaps":
            for half in total.chunk(2, 1):
                dist.all_reduce(half, group=group)
        elif way == "polls":
            other = torch.empty_like(total)
            works = [dist.irecv(other, 1 - rank), dist.isend(total, 1 - rank)]
            while not all(work.is_completed() for work in works):
                time.sleep(0.001)
            total = total + other
        elif way == "ring":
            other = torch.empty_like(total)
            swap = [dist.P2POp(dist.isend, total, 1 - rank), dist.P2POp(dist.irecv, other, 1 - rank)]
            assert all(
                work.wait() and (work.is_completed() or not at) for at, work in enumerate(dist.batch_isend_irecv(swap))
            )
            total = total + other
        else:
            work = dist.all_reduce(total, group=group, async_op=True)
            {"waits": work.wait, "future": lambda: work.get_future().wait(), "hurries": list}[way]()
        return total * 1

    model.down.register_forward_hook(add_up)
    return model
