"""Ranks compute one model's answer to one batch only if the ranks start alike."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from shardparity.parallelizers.builtin.patching import Undo
from shardparity.parallelizers.builtin.wire import Wire
from shardparity.parallelizers.wrapping import Forward, around, wrap_method
from shardparity.system.errors import UsageError
from shardparity.tensors.contents import digest, fingerprint
from shardparity.tensors.gathering import from_every_rank
from shardparity.tensors.seeding import reseed


def adopt_first_weights(model: nn.Module, wire: Wire) -> None:
    """Ranks draw a new head, or a new token's row, differently. As in DDP, the first rank's tensors win."""
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    reports = from_every_rank({name: digest(weight.cpu()) for name, weight in weights.items()}, wire.group)
    if any(report.keys() != weights.keys() for report in reports):
        raise UsageError("the ranks hold different models; build the same one on every rank")
    differing = {name: weight for name, weight in weights.items() if len({report[name] for report in reports}) > 1}
    for name, value in wire.broadcast(differing, 0).items() if differing else ():
        weights[name].data = value.detach().to(weights[name].device)


def require_same_call(named: Iterable[tuple[str, Any]], wire: Wire) -> None:
    def describe(value: Any) -> str:
        if type(value) in (list, tuple, dict):
            return " ".join(map(describe, [value[key] for key in sorted(value)] if type(value) is dict else value))
        if not isinstance(value, torch.Tensor):
            return ""
        # One token is a difference that a sample would miss.
        return fingerprint(value) if value.is_floating_point() else digest(value.cpu())

    own = sorted((name, describe(value)) for name, value in named)
    if any(other != own for other in from_every_rank(own, wire.group)):
        raise UsageError("the ranks passed different arguments; give one batch to all the pp and tp ranks of a replica")


@contextlib.contextmanager
def same_draws(wire: Wire, device: torch.device) -> Iterator[None]:
    """Ranks that sampled different tokens would go different ways."""
    seed = wire.broadcast(int(torch.randint(2**48, ())), 0)
    with own_random_stream(device):
        reseed(seed, device)
        yield


def act_as_one(model: nn.Module, wire: Wire, device: torch.device, undo: Undo) -> None:
    """For ranks that all work on one call: they must be given the same, and drop out the same features."""
    names = list(inspect.signature(model.forward).parameters)

    def call(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        require_same_call([*zip(names, args, strict=False), *kwargs.items()], wire)
        with same_draws(wire, device) if model.training else contextlib.nullcontext():
            return forward(*args, **kwargs)

    undo.callback(around(model, call))
    sample_alike(model, wire, device, undo)


def sample_alike(model: nn.Module, wire: Wire, device: torch.device, undo: Undo) -> None:
    if hasattr(model, "generate"):
        undo.callback(wrap_method(model, same_draws(wire, device), "generate"))


def own_random_stream(device: torch.device, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    devices = [] if device.type == "cpu" else [device]
    stream: contextlib.AbstractContextManager[Any] = torch.random.fork_rng(devices, enabled, device_type=device.type)
    return stream


class ConfigChanges:
    """A forward pass may write into the config (`problem_type`), and does so on one stage alone."""

    def __init__(self, model: nn.Module) -> None:
        found = (getattr(module, "config", None) for module in model.modules())
        self._configs = list({id(config): config for config in found if isinstance(config, PretrainedConfig)}.values())
        self._before = self._fields()

    def share(self, wire: Wire) -> None:
        changed = dict(self._fields().items() - self._before.items())
        for report in wire.exchange(changed):
            for (index, name), value in report.items():
                vars(self._configs[index])[name] = value

    def _fields(self) -> dict[tuple[int, str], Any]:
        return {
            (index, name): value
            for index, config in enumerate(self._configs)
            for name, value in vars(config).items()
            if isinstance(value, str | int | float | None)
        }
