"""Puts a mutant's fault into a model, split or not, through hooks alone."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardparity.results.result import kind_of
from shardparity.selftest.mutants.conditions import Facts
from shardparity.selftest.mutants.facts import read_facts
from shardparity.selftest.mutants.mutant import BrokenMutantError, Mutant
from shardparity.system.errors import UsageError, one_line


def _own_code(hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(hook)
    def guarded(*arguments: Any) -> Any:
        try:
            return hook(*arguments)
        except Exception as error:
            raise BrokenMutantError(one_line(error)) from error

    return guarded


class Fault:
    def __init__(self, model: Any, mutant: Mutant) -> None:
        self._model, self._mutant, self._conditions = model, mutant, mutant.conditions
        self.facts: Facts | None = None
        self._strikes, self._is_within_a_call = not mutant.when, False
        self._hooked: dict[int, torch.Tensor] = {}

    def plant(self) -> None:
        model, mutant = self._model, self._mutant
        model.register_forward_pre_hook(self._before_call, with_kwargs=True)
        model.register_forward_hook(self._after_call, always_call=True)
        if model.config.is_encoder_decoder:
            # `generate` calls the encoder by itself.
            model.get_encoder().register_forward_pre_hook(self._before_encoder, with_kwargs=True)
        if mutant.place == "argument":
            return
        path, _, weight = mutant.target.rpartition(".") if mutant.place == "weight" else (mutant.target, "", "")
        modules = [module for name, module in model.named_modules() if path in (name, kind_of(name))]
        if not modules:
            raise UsageError(f"{type(model).__name__} has no module '{path}'; correct the option target")
        for module in modules:
            if weight:
                module.register_forward_pre_hook(partial(self._before_weight_is_used, weight))
            else:
                module.register_forward_hook(self._after_module)

    def _notice(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        self.facts = facts = read_facts(self._model, arguments, self.facts)
        self._strikes = all(condition.holds(facts) for condition in self._conditions)
        return arguments

    @_own_code
    def _before_call(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._is_within_a_call = True
        arguments, mutant = self._notice(model, args, kwargs), self._mutant
        if not (self._strikes and mutant.place == "argument" and arguments.get(mutant.target) is not None):
            return None
        value = arguments.pop(mutant.target)
        if mutant.corruption == "scaled":
            # A count of labels may be no tensor, and is not to be rounded.
            arguments[mutant.target] = value * mutant.factor
        elif mutant.corruption != "dropped":
            arguments[mutant.target] = corrupt(value, mutant)
        return (), arguments

    def _after_call(self, *_: Any) -> None:
        self._is_within_a_call = False

    @_own_code
    def _before_encoder(self, encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_within_a_call:
            self._notice(encoder, args, kwargs)

    @_own_code
    def _after_module(self, _: nn.Module, __: Any, output: Any) -> Any:
        return with_first_tensor(output, self._change) if self._strikes else None

    def _change(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._mutant.place == "output":
            return corrupt(tensor, self._mutant)
        if tensor.requires_grad:
            # A module may return its input, whose other uses are not to be touched.
            tensor = tensor.clone()
            tensor.register_hook(self._corrupt_gradient)
        return tensor

    @_own_code
    def _before_weight_is_used(self, name: str, module: nn.Module, _: Any) -> None:
        """Only now does `fully_shard` show the weight that autograd will see."""
        weight = getattr(module, name)
        if weight.requires_grad and id(weight) not in self._hooked:
            self._hooked[id(weight)] = weight
            weight.register_hook(lambda gradient: self._corrupt_gradient(gradient) if self._strikes else None)

    @_own_code
    def _corrupt_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else corrupt(gradient, self._mutant)


def with_first_tensor(output: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Changes a module's main output, which transformers puts first."""
    if isinstance(output, torch.Tensor):
        return change(output) if output.is_floating_point() else output
    if isinstance(output, tuple) and output:
        return (with_first_tensor(output[0], change), *output[1:])
    if isinstance(output, Mapping) and output:
        key = next(iter(output))
        setattr(output, key, with_first_tensor(output[key], change))
    return output


def corrupt(tensor: torch.Tensor, mutant: Mutant) -> torch.Tensor:
    """Keeps the shape, dtype and strides, so that only values can give the fault away."""
    if isinstance(tensor, DTensor):
        local = corrupt(tensor.to_local(), mutant)
        return DTensor.from_local(
            local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
        )
    return torch.empty_like(tensor).copy_(_values(tensor, mutant))


def _values(tensor: torch.Tensor, mutant: Mutant) -> torch.Tensor:
    name = mutant.corruption
    if name == "scaled":
        return tensor * mutant.factor
    if name == "zeroed":
        return tensor * 0
    if name in ("float16", "bfloat16"):
        return tensor.to(getattr(torch, name))
    # A module's output may have fewer axes in another kind of call.
    if mutant.axis >= tensor.ndim or not tensor.numel():
        return tensor
    if name == "shifted":
        return tensor.roll(1, mutant.axis)
    axis = tensor.ndim - 1 if name == "half-lost" else mutant.axis
    size = tensor.shape[axis]
    lost = torch.arange(size // 2 if name == "half-lost" else size - 1, size, device=tensor.device)
    return tensor.index_fill(axis, lost, 0)
