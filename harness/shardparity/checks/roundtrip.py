"""After `deparallelize`, the model is the one that went in, bit for bit, and can be split again."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardparity import compat
from shardparity.compare.observation import Observation, main_value
from shardparity.parallelizers.registry import pipelined_class
from shardparity.subjects.subject import Subject
from shardparity.system.errors import one_line
from shardparity.tensors.calling import call_with
from shardparity.tensors.contents import digest
from shardparity.tensors.flattening import flatten

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def observe(subject: Subject) -> Observation:
    model, seen = subject.model, Observation()
    _leave_marks(model)
    state = _ModelState(model)

    def run(subject_model: Any) -> Any:
        arguments = subject.fresh_batch().labelled
        with subject.running(), torch.no_grad():
            return call_with(subject_model, arguments)

    twin = subject.split(model)
    first, repeated = _digests(run(twin)), _digests(run(twin))
    if first != repeated:
        subject.unavailable_if_unsplit("the unsplit model gives different bits when it is called twice")
    model = subject.join(twin)
    # Called before it is described: a forward pass sets some attributes, and a stage runs only part of one.
    try:
        output = run(model)
    except Exception as error:
        if subject.is_reference:
            raise
        output = f"raised {one_line(error)}"
    state.describe(model, seen, "joined")
    seen.add_exact("joined: output", output)
    seen.main = main_value(dict(flatten(output, "joined: output")))
    subject.calls.keep(seen)

    if subject.ranks.any(not state.has_same_frame(model)):
        subject.unavailable_if_unsplit("the unsplit model adds, drops or reshapes weights when it is called")
        # Splitting it again would raise, and bury what has been found. The values left out fail the check.
        return seen

    # The second trip is made in training mode, to show a join that settles on either mode.
    twin = subject.split(model.train())
    second = _digests(run(twin.eval()))
    # Whether a split is right is for `forward` to say. Here it need only be the same split, if it can repeat itself.
    seen.values["second split gives the first one's output"] = second == first or first != repeated
    with torch.no_grad():
        for weight in twin.train().parameters():
            # Doubling is exact and acts on each element alone, so it means the same however the weight is cut.
            weight.mul_(2)
    state.describe(subject.join(twin), seen, "changed while split", settings=False)
    return seen


def _leave_marks(model: nn.Module) -> None:
    """A frozen weight and a user's hook, since their defaults would survive being reset."""
    weights = list(model.parameters())
    weights[len(weights) // 2].requires_grad_(False)
    owners = [module for module in model.modules() if next(module.parameters(recurse=False), None) is not None]
    owners[len(owners) // 2].register_forward_hook(_users_hook)


def _users_hook(module: nn.Module, args: Any, output: Any) -> None:
    """Does nothing. It only has to be there still."""


def _digests(output: Any) -> dict[str, Any]:
    return {name: digest(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for name, leaf in flatten(output)}


class _ModelState:
    """Describes later models by the attributes that the first one had: sizes, padding_idx and the like."""

    def __init__(self, model: nn.Module) -> None:
        self._class, self._frame = type(model), _frame(model)
        self._attributes = {
            name: [key for key, value in vars(module).items() if _is_setting(key, value)]
            for name, module in model.named_modules(remove_duplicate=False)
        }

    def has_same_frame(self, model: nn.Module) -> bool:
        return _frame(model) == self._frame

    def describe(self, model: nn.Module, seen: Observation, stage: str, settings: bool = True) -> None:
        """`settings` are the config and the modules' attributes, which a forward pass may itself change."""
        changeable = (*self._settings(model), *_config(model)) if settings else ()
        for name, value in (*self._modules(model), *_tensors(model), *changeable):
            seen.add_exact(f"{stage}: {name}", value)

    def _modules(self, model: nn.Module) -> Iterator[tuple[str, Any]]:
        for path, module in model.named_modules(remove_duplicate=False):
            name, kind = path or "the model", type(module)
            # A pipelined class stands for its pretrained class.
            if module is model and kind is pipelined_class(self._class):
                kind = self._class
            yield f"type of {name}", f"{kind.__module__}.{kind.__qualname__}"
            yield f"hooks of {name}", _hooks(module)
            patched = (key for key, value in vars(module).items() if callable(value) and hasattr(type(module), key))
            yield f"patched methods of {name}", ", ".join(sorted(patched))
            yield f"training mode of {name}", module.training

    def _settings(self, model: nn.Module) -> Iterator[tuple[str, Any]]:
        for path, module in model.named_modules(remove_duplicate=False):
            for key in self._attributes.get(path, ()):
                yield f"{path}.{key}".lstrip("."), repr(getattr(module, key, "absent"))


def _frame(model: nn.Module) -> list[tuple[Any, ...]]:
    return [(name, type(weight), weight.shape, weight.device) for name, weight in model.named_parameters()]


def _is_setting(key: str, value: Any) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    is_plain = all(isinstance(part, str | int | float | None) for part in parts)
    return is_plain and key != "training" and not key.startswith("_")


def _hooks(module: nn.Module) -> str:
    return ", ".join(
        f"{kind.strip('_')[:-1]} {_name(hook)}" for kind in _HOOKS for hook in getattr(module, kind).values()
    )


def _name(hook: Any) -> str:
    hook = hook.func if isinstance(hook, functools.partial) else getattr(hook, "hook", hook)
    return str(getattr(hook, "__qualname__", type(hook).__qualname__))


def _tensors(model: nn.Module) -> Iterator[tuple[str, Any]]:
    weights = dict(model.named_parameters(remove_duplicate=False))
    # Optimizer states are saved by position, so the order matters too.
    neighbours = dict(zip(list(weights)[1:], weights, strict=False))
    first_names: dict[int, str] = {}
    saved = model.state_dict(keep_vars=True).keys()
    for name, tensor in (*weights.items(), *model.named_buffers(remove_duplicate=False)):
        first = first_names.setdefault(id(tensor), name)
        if name in weights:
            yield f"tie of {name}", first if first != name else None
            yield f"weight before {name}", neighbours.get(name)
        if first == name or name not in weights:
            # Gathering what was left sharded is not ours to do, and would hang if one rank differed.
            yield name, tensor.to_local() if isinstance(tensor, DTensor) else tensor
        yield f"type of {name}", type(tensor).__name__
        yield f"{name}.requires_grad", tensor.requires_grad
        yield f"{name}.device", _device(tensor)
        yield f"{name} in state_dict", name in saved


def _device(tensor: torch.Tensor) -> str:
    """Each rank has its own device, which counts as the same one."""
    device = tensor.device
    own = device.index is None or device.index == torch.accelerator.current_device_index()
    return device.type if own else str(device)


def _config(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name in ("config", "generation_config"):
        if to_dict := getattr(getattr(model, name, None), "to_dict", None):
            for key, value in to_dict().items():
                yield f"{name}.{key}", json.dumps(value, sort_keys=True, default=str)
    yield "the attention implementation", compat.attention_implementation(model)
