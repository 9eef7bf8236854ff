"""A batch, and what the modules that fill it need to know."""

import inspect
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardparity.catalog.recipes import Recipe, recipe_for
from shardparity.core.seeds import derive_seed
from shardparity.core.spec import Task

# Neither two, three nor four micro-batches divide it.
ROWS = 5
# Real weights cost far more a row. These are the fewest that are full, padded right and padded left.
CHECKPOINT_ROWS = 3
IGNORED = -100
Arguments = dict[str, Any]
_INDICES_INTO_THE_BATCH = {"sampled_negative_indices"}


@dataclass
class Batch:
    inputs: Arguments
    labels: Arguments = field(default_factory=dict)
    """The arguments that make the model return a loss."""
    notes: list[str] = field(default_factory=list)

    @property
    def labelled(self) -> Arguments:
        return self.inputs | self.labels

    @property
    def rows(self) -> int:
        tensors = (leaf for leaf in tree_leaves(self.inputs) if isinstance(leaf, torch.Tensor) and leaf.ndim)
        return len(next(tensors, ()))

    def dealt(self, replica: int, replicas: int) -> "Batch":
        """One replica's rows. Replicas may get unequal numbers of them."""
        rows = self.rows
        if replicas == 1:
            return self

        def deal(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[replica::replicas].clone() if tensor.shape[:1] == (rows,) else tensor

        inputs, labels = tree_map_only(torch.Tensor, deal, (self.inputs, self.labels))
        for name in _INDICES_INTO_THE_BATCH & labels.keys():
            own, length = labels[name].shape[:2]
            labels[name] = labels[name] % length + length * torch.arange(own)[:, None, None]
        return Batch(inputs, labels, self.notes)

    def rolled(self, shift: int) -> "Batch":
        """The rows in another order: the same shapes, with other contents and padding in every place."""
        rows = self.rows

        def roll(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.roll(shift, 0) if tensor.shape[:1] == (rows,) else tensor

        inputs, labels = tree_map_only(torch.Tensor, roll, (self.inputs, self.labels))
        return Batch(inputs, labels, self.notes)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Batch":
        """A copy that shares nothing with this batch, since some models write into their inputs."""

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

        inputs, labels = tree_map_only(torch.Tensor, convert, (self.inputs, self.labels))
        return Batch(inputs, labels, self.notes)


@dataclass
class Request:
    """The model that inputs are wanted for."""

    model: nn.Module
    task: Task
    seed: int = 0
    rows: int = ROWS
    number: int = 0
    """Which batch of a stream it is. Later ones have other lengths, and take later samples."""

    @cached_property
    def config(self) -> Any:
        return self.model.config

    @cached_property
    def recipe(self) -> Recipe:
        return recipe_for(self.config.model_type, type(self.model).__name__)

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self.model.forward).parameters)

    @property
    def extra_length(self) -> int:
        return 0 if self.recipe.fixed_length else (0, 3, 1, 4, 2)[self.number % 5]

    def takes(self, name: str) -> bool:
        return name in self._parameters

    def accepted(self, arguments: Arguments) -> Arguments:
        return {name: value for name, value in arguments.items() if self.takes(name)}

    def setting(self, *names: str, default: Any = None) -> Any:
        """The first of these config fields that is set, here or in a sub-config."""
        parts = [getattr(self.config, name, None) for name in getattr(self.config, "sub_configs", {})]
        values = (getattr(config, name, None) for config in [self.config, *parts] for name in names)
        return next((value for value in values if value is not None), default)

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self.seed, purpose))

    def integers(self, purpose: str, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self.generator(purpose))

    def normal(self, purpose: str, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator(purpose), dtype=torch.float32)


def ragged_mask(rows: int, length: int, left_padding: bool = False) -> torch.Tensor:
    """Row 0 is full, and the others are shorter. With `left_padding`, every second short row pads on the left."""
    mask = torch.zeros(rows, length, dtype=torch.long)
    for row in range(rows):
        kept = max(1, round(length * (1.0, 0.7, 0.85, 0.45, 0.6)[row % 5]))
        start = length - kept if left_padding and row % 2 == 0 else 0
        mask[row, start : start + kept] = 1
    return mask
