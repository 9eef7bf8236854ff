"""`torch.sim`: the part of `torch.cuda` that torch and transformers call."""

import contextlib
import os
from types import SimpleNamespace

import torch

generator = torch.Generator()
_started = []
# Without it, gradient checkpointing would not restore the generator.
_initialized = True


def _visible():
    return os.environ.get("SIMULATED_DEVICES", "0").split(",")


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def _lazy_init():
    _started.append(os.getpid())


def _is_in_bad_fork():
    return bool(_started) and _started[0] != os.getpid()


def is_available():
    return True


def is_initialized():
    return bool(_started)


def device_count():
    return len(_visible())


def current_device():
    return torch.accelerator.current_device_index()


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


def device(device):
    return torch.accelerator.device_index(_index(device))


def get_device_name(device=None):
    return "Simulated"


def get_device_properties(device=None):
    return SimpleNamespace(name=get_device_name(), uuid=f"sim-{_visible()[_index(device)]}")


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def synchronize(device=None):
    torch.accelerator.synchronize(device)


def empty_cache():
    pass


def manual_seed(seed):
    # One seed gives other numbers on a GPU than on the CPU.
    generator.manual_seed(seed ^ 1)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return generator.get_state()


def set_rng_state(state, device=None):
    generator.set_state(state)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return torch.Stream(device or "sim")


class Event(torch.Event):
    def __new__(cls, **settings):
        return torch.Event("sim")


def current_stream(device=None):
    return torch.accelerator.current_stream()


def stream(stream):
    return contextlib.nullcontext()
