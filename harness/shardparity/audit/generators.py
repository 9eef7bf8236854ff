"""The state of every random generator that a model may draw from."""

import random
import sys

import torch

from .records import Generators


def generators(device: torch.device) -> Generators:
    numpy = sys.modules.get("numpy.random")
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return Generators(torch.get_rng_state(), on_device, random.getstate(), numpy.get_state() if numpy else None)


def restore(state: Generators, device: torch.device) -> None:
    torch.set_rng_state(state.torch_cpu)
    random.setstate(state.python)
    if state.torch_device is not None:
        torch.get_device_module(device).set_rng_state(state.torch_device, device)
    if state.numpy is not None:
        sys.modules["numpy.random"].set_state(state.numpy)


def has_drawn(since: Generators, device: torch.device) -> bool:
    """From torch's."""
    now = generators(device)
    pairs = [(since.torch_cpu, now.torch_cpu), (since.torch_device, now.torch_device)]
    return any(old is not None and new is not None and not torch.equal(old, new) for old, new in pairs)
