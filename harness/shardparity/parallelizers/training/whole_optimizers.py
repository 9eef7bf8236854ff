"""Optimizers that are given a model's own weights, split or not: the user's, and Muon."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from shardparity.config.functions import call_on, load_function
from shardparity.config.training import Training
from shardparity.system.errors import UsageError

_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum")
_LARGE = 10**7
_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")


def elementwise(weights: list[torch.Tensor], training: Training, name: str) -> Optimizer:
    groups: Any = [{"params": weights}]
    common: dict[str, Any] = {"lr": training.learning_rate, "weight_decay": training.weight_decay}
    # It makes one pass over a weight, and no temporary of that size.
    is_large = sum(each.numel() for each in weights) > _LARGE
    if is_large and all(
        type(each) in (torch.Tensor, nn.Parameter) and each.is_cpu and each.is_contiguous() for each in weights
    ):
        common["fused"] = name != "sgd"
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=training.momentum, **common)
    kind = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return kind(groups, betas=training.betas, eps=training.eps, **common)


class Optimizers:
    """One or several, as one. Each group keeps its own rate, and the schedule scales them all."""

    def __init__(self, every: list[Optimizer], training: Training) -> None:
        self._every, self._training = every, training
        self._rates = [[float(group["lr"]) if "lr" in group else None for group in each.param_groups] for each in every]

    @classmethod
    def of(cls, model: nn.Module, weights: Mapping[str, torch.Tensor], training: Training, mesh: Any) -> "Optimizers":
        """`weights` are those to train, by the unsplit model's names. `mesh` is None if the model is not split."""
        if training.optimizer in training.functions:
            with _unsharded() if mesh is None else contextlib.nullcontext():
                return cls(_from_the_user(model, list(weights.values()), training, mesh), training)
        if training.optimizer != "muon":
            return cls([elementwise(list(weights.values()), training, training.optimizer)], training)
        # As it is meant to be used: for the layers' matrices, with AdamW for embeddings, heads and vectors.
        matrices = {name: each for name, each in weights.items() if each.ndim == 2 and _IN_A_LAYER.search(name)}
        others = [each for name, each in weights.items() if name not in matrices]
        groups: Any = [{"params": list(matrices.values())}]
        muon = torch.optim.Muon(groups, training.learning_rate, training.weight_decay, training.momentum)
        return cls([muon, elementwise(others, training, "adamw")], training)

    def step(self, number: int) -> None:
        rate, usual = self._training.rate_at(number), self._training.learning_rate
        for optimizer, rates in zip(self._every, self._rates, strict=True):
            for group, own in zip(optimizer.param_groups, rates, strict=True):
                group.update({} if own is None else {"lr": rate * (own / usual)})
            optimizer.step()

    def state_of(self, weight: torch.Tensor) -> dict[str, Any]:
        return next((each.state[weight] for each in self._keepers() if each.state.get(weight)), {})

    def settings_of(self, weight: torch.Tensor) -> dict[str, Any]:
        """Of its group, with the optimizer's class."""
        groups = ((each, group) for each in self._keepers() for group in each.param_groups)
        for optimizer, group in (each for each in groups if any(own is weight for own in each[1]["params"])):
            return {"optimizer": type(optimizer).__name__} | {key: group[key] for key in _SETTINGS if key in group}
        return {}

    def restore(self, states: Mapping[torch.Tensor, dict[str, Any]]) -> None:
        for optimizer in self._keepers():
            optimizer.state.clear()
            own = (weight for group in optimizer.param_groups for weight in group["params"])
            optimizer.state.update({weight: states[weight] for weight in own if weight in states})

    def _keepers(self) -> list[Optimizer]:
        return [each.optim if isinstance(each, ZeroRedundancyOptimizer) else each for each in self._every]


def _from_the_user(model: nn.Module, weights: list[torch.Tensor], training: Training, mesh: Any) -> list[Optimizer]:
    make = load_function(training.optimizer)
    if isinstance(make, type) and issubclass(make, Optimizer):
        return [make(weights, lr=training.learning_rate)]  # type: ignore[call-arg]
    made = call_on(make, model, mesh)
    every = list(made) if isinstance(made, list | tuple) else [made]
    if strangers := [each for each in every if not isinstance(each, Optimizer)] or ([made] * (not every)):
        raise UsageError(
            f"{training.optimizer} returned a {type(strangers[0]).__name__}; return an Optimizer, or a list of them"
        )
    return every


@contextlib.contextmanager
def _unsharded() -> Iterator[None]:
    """With no ranks to share its state out among, ZeroRedundancyOptimizer is the optimizer that it wraps."""

    def plain(
        self: Any,
        params: Any,
        optimizer_class: Any,
        process_group: Any = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        self.__class__ = optimizer_class
        optimizer_class.__init__(self, params, **defaults)

    with mock.patch.object(ZeroRedundancyOptimizer, "__init__", plain):
        yield
