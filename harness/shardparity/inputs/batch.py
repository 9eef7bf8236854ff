"""A batch, and what the modules that fill it need to know."""

import copy
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers import PretrainedConfig

from shardparity import compat
from shardparity.cases.spec import Task
from shardparity.catalog.recipes import recipe_for
from shardparity.config.recipe import Recipe
from shardparity.system.seeds import derive_seed

# Neither two, three nor four micro-batches divide it.
ROWS = 5
# Real weights cost far more a row. These are the fewest that are full, padded right and padded left.
CHECKPOINT_ROWS = 3
EXTRA_LENGTHS = (0, 3, 1, 4, 2)
"""Of a stream's batches, in turn."""
IGNORED = -100
Arguments = dict[str, Any]
_SUB_CONFIGS = {
    "text": ("text", "llm", "language"),
    "image": ("vis", "vit", "image"),
    "audio": ("audio", "encoder", "speech"),
}
_INDICES_INTO_THE_BATCH = {"sampled_negative_indices"}


@dataclass
class Batch:
    inputs: Arguments
    labels: Arguments = field(default_factory=dict)
    """The arguments that make the model return a loss."""
    notes: list[str] = field(default_factory=list)
    flat: frozenset[str] = frozenset()
    """The arguments that have several entries for each row, end to end, as an image's patches are."""
    lacks: tuple[str, ...] = ()
    """Says of each modality that the model has and was not fed, and of its labels, why not."""

    @property
    def labelled(self) -> Arguments:
        return self.inputs | self.labels

    @property
    def rows(self) -> int:
        by_row = [value for name, value in self.inputs.items() if name not in self.flat]
        return len(next((leaf for leaf in tree_leaves(by_row) if isinstance(leaf, torch.Tensor) and leaf.ndim), ()))

    def with_labels_apart(self) -> "Batch":
        """A user's own inputs come with their labels among them."""
        labels = {name: value for name, value in self.inputs.items() if name == "labels"}
        inputs = {name: value for name, value in self.inputs.items() if name not in labels}
        return replace(self, inputs=inputs, labels=labels | self.labels)

    def dealt(self, replica: int, replicas: int) -> "Batch":
        """One replica's rows. Replicas may get unequal numbers of them."""
        return self if replicas == 1 else self.rows_at(range(replica, self.rows, replicas))

    def rows_at(self, places: Iterable[int]) -> "Batch":
        """Places past the last row begin again at the first."""
        indices = torch.tensor(list(places), dtype=torch.long) % max(1, self.rows)
        batch = self._by_rows(lambda tensor: tensor[indices.to(tensor.device)])
        for name in _INDICES_INTO_THE_BATCH & batch.labels.keys():
            own, length = batch.labels[name].shape[:2]
            starts = length * torch.arange(own, device=batch.labels[name].device)
            batch.labels[name] = batch.labels[name] % length + starts[:, None, None]
        return batch

    def rolled(self, shift: int) -> "Batch":
        """The rows in another order: the same shapes, with other contents and padding in every place."""
        return self._by_rows(lambda tensor: tensor.roll(shift, 0))

    def _by_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        rows = self.rows
        inputs, labels = tree_map_only(
            torch.Tensor, lambda each: change(each) if each.shape[:1] == (rows,) else each, (self.inputs, self.labels)
        )
        inputs |= {name: change(self.inputs[name].unflatten(0, (rows, -1))).flatten(0, 1) for name in self.flat}
        return replace(self, inputs=inputs, labels=labels)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Batch":
        """A copy that shares nothing with this batch, since some models write into their inputs."""

        def convert(leaf: Any) -> Any:
            # A tokenizer's or a processor's output is no dict to torch.
            if isinstance(leaf, UserDict):
                (own := copy.copy(leaf)).data = tree_map(convert, leaf.data)
                return own
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return leaf.to(device, dtype if leaf.is_floating_point() else leaf.dtype, copy=True)

        inputs, labels = tree_map(convert, (self.inputs, self.labels))
        return replace(self, inputs=inputs, labels=labels)


@dataclass
class Request:
    """The model that inputs are wanted for."""

    model: nn.Module
    task: Task
    seed: int = 0
    rows: int = ROWS
    number: int = 0
    """Which batch of a stream it is. Later ones have other lengths, and take later samples."""
    recipes: str = ""

    @cached_property
    def config(self) -> Any:
        return self.model.config

    @cached_property
    def recipe(self) -> Recipe:
        return recipe_for(self.config.model_type, type(self.model).__name__, self.recipes)

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self.model.forward).parameters) - set(self.recipe.omit)

    @property
    def extra_length(self) -> int:
        return 0 if self.recipe.fixed_length else EXTRA_LENGTHS[self.number % len(EXTRA_LENGTHS)]

    def takes(self, name: str) -> bool:
        return name in self._parameters

    def accepted(self, arguments: Arguments) -> Arguments:
        return {name: value for name, value in arguments.items() if self.takes(name)}

    def setting(self, *names: str, default: Any = None, of: str = "text") -> Any:
        """The first of these config fields that is set. The sub-configs `of` a modality are asked before the others."""
        configs = sorted(_configs(self.config, ""), key=lambda found: _preference(found[0], of))
        values = (compat.config_value(config, name) for _, config in configs for name in names)
        return next((value for value in values if value is not None), default)

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self.seed, purpose))

    def integers(self, purpose: str, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self.generator(purpose))

    def normal(self, purpose: str, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator(purpose), dtype=torch.float32)


Form = Callable[[Request], Arguments]
"""One way in which models take a modality."""


def _configs(config: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, config
    for name, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            yield from _configs(value, f"{path}.{name}")


def _preference(path: str, modality: str) -> tuple[int, int]:
    is_its_own = any(word in path for word in _SUB_CONFIGS[modality])
    return (0 if not path and modality == "text" else 1 if is_its_own else 2 if not path else 3), path.count(".")


def ragged_mask(rows: int, length: int, left_padding: bool = False) -> torch.Tensor:
    """Row 0 is full, and the others are shorter. With `left_padding`, every second short row pads on the left."""
    mask = torch.zeros(rows, length, dtype=torch.long)
    for row in range(rows):
        kept = max(1, round(length * (1.0, 0.7, 0.85, 0.45, 0.6)[row % 5]))
        start = length - kept if left_padding and row % 2 == 0 else 0
        mask[row, start : start + kept] = 1
    return mask


class StripBatch(Batch):
    """A batch whose pictures share one strip of patches, so that its rows run along the strip's last axis."""

    @property
    def rows(self) -> int:
        return len(self.inputs["target_sizes"])

    def _by_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        batch = super()._by_rows(change)
        pieces = torch.stack(self.inputs["pixel_values"].chunk(self.rows, -1))
        return replace(batch, inputs=batch.inputs | {"pixel_values": torch.cat(change(pieces).unbind(), -1)})


def kind_of_batch(inputs: Arguments) -> type[Batch]:
    has_strip = "target_sizes" in inputs and "pixel_values" in inputs and len(inputs["pixel_values"]) == 1
    return StripBatch if has_strip else Batch
