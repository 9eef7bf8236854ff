"""The inputs that a user gives with their own model."""

import inspect
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardparity.catalog.adapters import base_of
from shardparity.system.errors import UsageError, refusing
from shardparity.system.seeds import derive_seed
from shardparity.tensors.calling import Target, positional

OwnLoss = Callable[[Any, Any], torch.Tensor]
USUAL_LENGTH = 13
"""In tokens. It is also the length that a batch's own sound or picture stands for."""


@dataclass(frozen=True)
class OwnInputs:
    given: Any
    """A dict, a tuple, a tensor, or a function of the rows and the length that returns one of those."""
    names: list[str]
    """Of the parameters that the model takes by position."""
    loss: OwnLoss | None
    """With one, the last input is its target."""

    @classmethod
    def of(cls, model: nn.Module, given: Any, loss: OwnLoss | None) -> "OwnInputs":
        parameters = inspect.signature(base_of(model).forward).parameters.values()
        return cls(given, [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD], loss)

    @property
    def can_vary(self) -> bool:
        return callable(self.given)

    def arguments(self, rows: int = 5, length: int = USUAL_LENGTH, seed: int = 0) -> dict[str, Any]:
        given = self._made(rows, length, seed) if self.can_vary else self.given
        given = tree_map_only(torch.Tensor, torch.Tensor.cpu, (given,) if torch.is_tensor(given) else given)
        if isinstance(given, tuple | list):
            names = [*self.names, *(f"argument {place}" for place in range(len(self.names), len(given)))]
            given = {positional(names[place], place): value for place, value in enumerate(given)}
        if not isinstance(given, Mapping):
            raise UsageError(f"the inputs are a {type(given).__name__}; give a dict or a tuple of arguments")
        if self.loss is None:
            return dict(given)
        if len(given) < 2:
            raise UsageError("with a loss function, the last input is its target; give one after the model's own")
        *inputs, (_, target) = given.items()
        return dict(inputs) | {Target("target" if "labels" in dict(inputs) else "labels"): target}

    def _made(self, rows: int, length: int, seed: int) -> Any:
        own = derive_seed(seed, f"inputs {rows} {length}") % 2**32
        with torch.random.fork_rng(devices=[]), refusing(f"inputs({rows}, {length}) raised", "mend that function"):
            torch.default_generator.manual_seed(own)
            random.seed(own)
            np.random.seed(own)
            return self.given(rows, length)
