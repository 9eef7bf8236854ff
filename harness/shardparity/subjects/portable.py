"""Runs a model without the two things that make it another function on each device: its draws and its autocast."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# These count as random for their dropout, and the CPU has other operators in their place.
_FUSED = ("attention", "rnn", "lstm", "gru")


class Portable:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.changes: set[str] = set()
        """What was done to the model, in words."""
        self.draws_on_device = False
        """Whether some draw could not be moved to the CPU."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        generators = torch.get_device_module(self.device)
        before = generators.get_rng_state(self.device)
        with _NoAutocast(self), _DrawsOnCpu(self):
            yield
        self.draws_on_device |= not torch.equal(before, generators.get_rng_state(self.device))


class _NoAutocast(TorchFunctionMode):
    def __init__(self, run: Portable) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(map(torch.is_autocast_enabled, ("cpu", self._run.device.type))):
            return func(*args, **kwargs or {})
        self._run.changes.add("its autocast off")
        with torch._C._DisableAutocast():
            return func(*args, **kwargs or {})


class _DrawsOnCpu(TorchDispatchMode):
    def __init__(self, run: Portable) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, device = kwargs or {}, self._run.device
        if torch.Tag.nondeterministic_seeded not in func.tags or any(name in func.name() for name in _FUSED):
            return func(*args, **kwargs)
        places = [each.device for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if (kwargs.get("device") or next(iter(places), torch.device("cpu"))).type != device.type:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            self._run.draws_on_device = True
            return func(*args, **kwargs)
        self._run.changes.add("its random numbers drawn on the CPU")
        own_args, own_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        drawn = func(*own_args, **own_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        if "out" in kwargs:
            return kwargs["out"].resize_(drawn.shape).copy_(drawn)
        if drawn is own_args[0]:
            return args[0].copy_(drawn)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), drawn)
