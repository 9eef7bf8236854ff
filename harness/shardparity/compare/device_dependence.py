"""Finds out whether a model is another function on a device than on the CPU, by its own code."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardparity.compare.precision import comparable


def device_dependence(call: Callable[[], Any], device: torch.device, dtype: torch.dtype) -> str | None:
    """What the call does that the CPU cannot do alike, in words."""
    if device.type == "cpu":
        return None
    generators, watch = torch.get_device_module(device), _AutocastWatch(device.type)
    before = generators.get_rng_state(device)
    with torch.no_grad(), comparable(dtype, lambda: None), watch:
        call()
    if watch.has_seen_it:
        return f"turns on autocast for {device.type}"
    return None if torch.equal(before, generators.get_rng_state(device)) else "draws random numbers on the device"


class _AutocastWatch(TorchFunctionMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type, self.has_seen_it = device_type, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_it |= torch.is_autocast_enabled(self._device_type)
        return func(*args, **kwargs or {})
