"""Records what every module is given and returns, and the gradients that flow back through it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardparity.tensors.host import to_host
from shardparity.tensors.shape_inference import is_inferring_shapes
from shardparity.tensors.weights import UNSPLIT_PATH, local, mark_paths, plain_name


class Side(Enum):
    INPUT = auto()
    OUTPUT = auto()
    OUTPUT_GRADIENT = auto()
    INPUT_GRADIENT = auto()


@dataclass(eq=False)
class Call:
    path: str
    """In the unsplit model."""
    number: int
    """How many calls of that module came before it."""
    is_hollow: bool
    """The module's weights are on another rank, so this call only stands in for it."""
    start: int
    end: int = 0
    tensors: dict[tuple[Side, str], torch.Tensor] = field(default_factory=dict)
    children: list["Call"] = field(default_factory=list)


@dataclass
class Episode:
    """One of a check's uses of the model: a call, a generation, or a backward pass over some micro-batches."""

    roots: list[Call] = field(default_factory=list)
    calls: dict[str, list[Call]] = field(default_factory=dict)
    inputs: dict[Call, dict[str, torch.Tensor]] = field(default_factory=dict)
    """The ids and masks of each outermost call."""


class Tracer:
    def __init__(self, model: nn.Module, most_episodes: int | None, most_bytes: int) -> None:
        """Made before the split, so that modules which are moved or renumbered are still known."""
        self.episodes: list[Episode] = []
        self._most_episodes, self._room = most_episodes, most_bytes
        self._with_weights = {path for path, module in model.named_modules() if _has_weights(module)}
        self._stack: list[Call] = []
        self._is_on, self._clock = False, itertools.count()
        self._copies: Any = WeakIdKeyDictionary()
        mark_paths(model)

    def attach(self, twin: nn.Module) -> None:
        """Outermost among the hooks, so that a parallelizer's own count as part of the module."""
        for path, module in _paths(twin):
            is_hollow = path in self._with_weights and not _has_weights(module)
            enter, leave = partial(self._enter, path, is_hollow), self._leave
            module.register_forward_pre_hook(torch.compiler.disable(enter), prepend=True, with_kwargs=True)
            module.register_forward_hook(torch.compiler.disable(leave), always_call=True)

    def begin_episode(self) -> None:
        self._is_on = len(self.episodes) != self._most_episodes
        self.episodes += [Episode()] if self._is_on else []
        self._stack.clear()

    def _enter(self, path: str, is_hollow: bool, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_on or (not self._stack and is_inferring_shapes()):
            return None
        episode = self.episodes[-1]
        earlier = episode.calls.setdefault(path, [])
        call = Call(path, len(earlier), is_hollow, next(self._clock))
        earlier.append(call)
        (self._stack[-1].children if self._stack else episode.roots).append(call)
        if not self._stack:
            named = {name: local(each) for name, each in kwargs.items() if isinstance(each, torch.Tensor)}
            episode.inputs[call] = {name: each.cpu() for name, each in named.items() if not each.is_floating_point()}
        self._stack.append(call)

        name = next((name for name in ("hidden_states", "input") if name in kwargs), None)
        first: Any = args[0] if args else kwargs.get(name or "")
        if not _is_float(first):
            return None
        self._record(call, Side.INPUT, "", first)
        if not (first.requires_grad and torch.is_grad_enabled()):
            return None
        # A view of its own, whose gradient is what comes through this module alone.
        first = first.view_as(first)
        first.register_hook(partial(self._record, call, Side.INPUT_GRADIENT, ""))
        return ((first, *args[1:]), kwargs) if args else (args, kwargs | {str(name): first})

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._is_on and self._stack:
            call = self._stack.pop()
            call.end = next(self._clock)
            for name, tensor in _floats(output):
                self._record(call, Side.OUTPUT, name, tensor)
                if tensor.requires_grad:
                    tensor.register_hook(partial(self._record, call, Side.OUTPUT_GRADIENT, name))

    def _record(self, call: Call, side: Side, name: str, tensor: torch.Tensor | None) -> None:
        """Never gathers, since ranks need not make the same calls."""
        if tensor is None or tensor.is_meta or tensor.is_sparse or self._room <= 0:
            return
        # One module's output is the next one's input, and is kept once unless it was changed in between.
        copy = self._copies.get(tensor)
        if copy is None or not torch.equal(copy, local(tensor).detach().cpu()):
            copy = self._copies[tensor] = to_host(local(tensor))
            self._room -= copy.nbytes
        call.tensors[side, name] = copy


def _paths(twin: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A module that the split made takes its path from where it stands. One within its own stand-in is left out."""
    paths: dict[str, str] = {}
    for name, module in twin.named_modules():
        parent, _, own = name.rpartition(".")
        derived = plain_name(f"{paths[parent]}.{own}.".lstrip(".")).rstrip(".") if name else ""
        paths[name] = path = vars(module).get(UNSPLIT_PATH, derived)
        if not (name and path == paths[parent]):
            yield path, module


def _has_weights(module: nn.Module) -> bool:
    return any(not weight.is_meta for weight in module.parameters())


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _floats(output: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The outermost ones. Those within are hidden states and the like, which other calls have returned."""
    if isinstance(output, Mapping):
        parts = [(str(name), part) for name, part in output.items()]
    else:
        parts = [(str(at), part) for at, part in enumerate(output if isinstance(output, tuple | list) else [output])]
    return ((name, part) for name, part in parts if _is_float(part))
