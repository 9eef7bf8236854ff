"""One dry run, which finds the order of a model's calls and the weights that each reads.

It runs on a copy whose weights are one number each, so it needs memory for one weight at a time.
"""

import contextlib
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import for_training
from shardparity.catalog.units import find_units
from shardparity.inputs.make import example_inputs
from shardparity.parallelizers.builtin.pipeline.intercepting import Function, enclosing_functions, intercepting
from shardparity.parallelizers.builtin.wire import Wire
from shardparity.parallelizers.wrapping import Forward
from shardparity.system.errors import PlanError, one_line

_HARMLESS_WEIGHT = 0.01
_LARGE = 2**16
_ATEN = torch.ops.aten
# These are tagged as random for the dropout that they have in training.
_MAY_NOT_DRAW = re.compile("attention|dropout|rnn|lstm|gru|rrelu")


@dataclass
class Call:
    unit: str
    is_layer: bool
    weights: set[str]
    glue_weights: set[str] = field(default_factory=set)
    """What the glue reads between this call and the next."""


@dataclass
class Survey:
    calls: list[Call] = field(default_factory=list)
    opening_weights: set[str] = field(default_factory=set)
    """What the glue reads before the first call."""
    functions: set[Function] = field(default_factory=set)
    """The autograd functions that call units."""
    training_calls: list[Call] = field(default_factory=list)
    """Looked for only where some unit is not called in eval mode."""
    draws: bool = False
    """The model takes random numbers even in eval mode."""

    @property
    def layer_count(self) -> int:
        return sum(call.is_layer for call in self.calls)


def shared_survey(model: nn.Module, inputs: Mapping[str, Any] | None, wire: Wire) -> Survey:
    """Collective. The first stage takes it for all, but an error or an autograd function each must find for itself."""
    own, names = None, " ".join(name for name, _ in model.named_parameters())
    with contextlib.suppress(Exception):
        own = None if wire.stage else take_survey(model, inputs)
    # Ranks that hold different models are told so later.
    shared: dict[str, Survey] = wire.broadcast({names: own} if own and not own.functions else {}, 0)
    return shared.get(names) or own or take_survey(model, inputs)


def take_survey(model: nn.Module, inputs: Mapping[str, Any] | None) -> Survey:
    hollow = _hollow_copy(model).eval()
    try:
        survey = _dry_run(hollow, inputs)
    except Exception:
        # Equal weights can lead a model where real ones never do, such as to a box outside the page.
        hollow = copy_of(model, {id(each): each for each in model.parameters()}).eval()
        survey = _dry_run(hollow, inputs)
    if find_units(hollow).modules.keys() - {call.unit for call in survey.calls}:
        # A model that cannot train on these inputs can still be split for inference.
        with contextlib.suppress(Exception):
            survey.training_calls = _dry_run(for_training(hollow), inputs).calls
    return survey


def _dry_run(hollow: nn.Module, inputs: Mapping[str, Any] | None) -> Survey:
    device = next(hollow.parameters()).device
    units, survey = find_units(hollow), Survey()
    reads = _WeightReads(hollow, survey.opening_weights)

    def note(unit: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(unit, unit in units.layers, set())
        survey.calls.append(call)
        if not torch._C._is_fwd_grad_enabled():
            survey.functions |= enclosing_functions()
        reads.into = call.weights
        output = forward(*args, **kwargs)
        reads.into = call.glue_weights
        return output

    def fit(tensor: torch.Tensor) -> torch.Tensor:
        dtype = next(hollow.parameters()).dtype if inputs is None and tensor.is_floating_point() else tensor.dtype
        return tensor.to(device, dtype, copy=True)

    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            given = example_inputs(hollow, rows=2) if inputs is None else dict(inputs)
            given = tree_map_only(torch.Tensor, fit, given)
            if "use_cache" in inspect.signature(hollow.forward).parameters:
                given.setdefault("use_cache", False)
            with intercepting(units, note), reads:
                hollow(**given)
    except Exception as error:
        if inputs is not None:
            raise
        raise PlanError(
            f"cannot make inputs for {type(hollow).__name__} from its config ({one_line(error, 120)}); "
            "set the model's example_inputs before parallelize()"
        ) from error
    survey.draws = reads.has_drawn
    return survey


def _hollow_copy(model: nn.Module) -> nn.Module:
    def hollow(weight: nn.Parameter) -> nn.Parameter:
        value = torch.full((), _HARMLESS_WEIGHT, dtype=weight.dtype, device=weight.device)
        return nn.Parameter(value.expand(weight.shape), weight.requires_grad)

    return copy_of(model, {id(weight): hollow(weight) for weight in model.parameters()})


class _WeightReads(TorchDispatchMode):
    def __init__(self, model: nn.Module, into: set[str]) -> None:
        super().__init__()
        self.into, self.has_drawn = into, False
        self._names = {weight.untyped_storage(): name for name, weight in model.named_parameters()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def read(tensor: torch.Tensor) -> torch.Tensor:
            name = self._names.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
            if name is None:
                return tensor
            self.into.add(name)
            # Some kernels refuse a tensor without strides, so it is filled in for this one operation.
            return tensor if func.is_view else tensor.clone(memory_format=torch.contiguous_format)

        def fill(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(fill, value))
            return read(value) if isinstance(value, torch.Tensor) else value

        self.has_drawn |= _draws(func)
        # All rows and columns of a hollow weight are alike, so one stands for the rest.
        if func is _ATEN.embedding.default and self._read_if_hollow(args[0]):
            return args[0][args[1]].contiguous()
        if func in (_ATEN.mm.default, _ATEN.addmm.default) and not kwargs and self._read_if_hollow(args[-1]):
            *bias, left = map(fill, args[:-1])
            product = (left @ args[-1][:, :1].contiguous()).repeat(1, args[-1].shape[1])
            return product + bias[0] if bias else product
        return func(*map(fill, args), **{name: fill(value) for name, value in (kwargs or {}).items()})

    def _read_if_hollow(self, tensor: torch.Tensor) -> bool:
        is_hollow = tensor.layout == torch.strided and tensor.numel() > _LARGE and not any(tensor.stride())
        if name := is_hollow and self._names.get(tensor.untyped_storage()):
            self.into.add(name)
        return bool(name)


@cache
def _draws(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags and not _MAY_NOT_DRAW.search(str(operation))
