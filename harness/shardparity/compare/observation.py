"""What a check sees of a model: named values, flat, on the CPU."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardparity.config.call_kinds import unkeyed
from shardparity.tensors.contents import CACHED_ELEMENTS, MASK_MAGNITUDE, digest
from shardparity.tensors.flattening import Fact, flatten
from shardparity.tensors.host import to_host

# Larger tensors that must be bit-equal travel as a digest, at the price of not knowing where they differ.
MAX_EXACT_ELEMENTS = 2**17
_SUMS_A_ROW = 4
_MOST_LOGITS = 2**23


class Fault(str):
    """In place of the None that the unsplit model has: what a twin does wrong, in words."""


@dataclass
class Measured:
    """Floats that may differ from the reference's by noise."""

    tensor: torch.Tensor
    padded: torch.Tensor | None = None
    """True at positions that only padding produced. Broadcasts against `tensor`."""
    kind: str | None = None
    """Values of one kind, such as all gradients, lend each other a floor under their noise."""
    padded_rows: torch.Tensor | None = None
    """True for the rows that have any padding."""
    by_step: bool = False
    """The first axis runs along steps, and the rows come second."""
    is_later: bool = False
    """It comes of a step after the first."""

    def __post_init__(self) -> None:
        """Values are judged on the host, whichever check makes them."""
        self.tensor = self.tensor if self.tensor.is_cpu else to_host(self.tensor)


@dataclass
class Observation:
    values: dict[str, Measured | torch.Tensor | Fact] = field(default_factory=dict)
    """Whatever is not Measured must be equal exactly."""
    main: str | None = None
    """The value that the model exists to compute."""
    absent: bool = False
    """This rank is an early stage of a pipeline that answers on its last stage alone."""
    waived: tuple[str, ...] = ()
    """The groups of values, by the name that they were flattened under, that this twin was not asked for."""
    elsewhere: set[str] = field(default_factory=set)
    """The values about weights that other ranks hold."""
    inconclusive_reason: str | None = None
    """Why the check could not have failed, if the check itself found that."""
    parts: list[int] = field(default_factory=list)
    """How many values there were at the end of each part of the check."""
    calls: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Each call that was made, in words, with the kinds by which it can be skipped."""

    def waives(self, name: str) -> bool:
        return name in self.elsewhere or any(re.match(rf"(type\()?{group}\b", name) for group in self.waived)

    def without(self, calls: Collection[str]) -> "Observation":
        values = {key: value for key, value in self.values.items() if unkeyed(key)[1] not in calls}
        return replace(self, values=values, calls={key: each for key, each in self.calls.items() if key not in calls})

    def add_exact(self, name: str, tree: Any) -> None:
        for path, leaf in flatten(tree, name):
            if isinstance(leaf, torch.Tensor) and leaf.numel() > MAX_EXACT_ELEMENTS:
                leaf = digest(leaf)
            self.values[path] = leaf


def condensed(tensor: torch.Tensor) -> torch.Tensor:
    """A large matrix as a few sums of each row under random signs. Every element still counts, and keeps its row."""
    if tensor.numel() <= MAX_EXACT_ELEMENTS or tensor.ndim < 2 or tensor[0].numel() <= _SUMS_A_ROW:
        return tensor
    rows = tensor.flatten(1)
    signs = torch.randint(2, (_SUMS_A_ROW, rows.shape[1]), generator=torch.Generator().manual_seed(0)).double() * 2 - 1
    # A part in float64 stays in the cache, and BLAS is several times quicker with the narrow matrix first.
    sums = torch.cat([(signs @ part.double().T).T for part in rows.split(max(1, CACHED_ELEMENTS // rows.shape[1]))])
    return sums.div(math.sqrt(rows.shape[1])).to(tensor.dtype)


def condensed_by_token(tensor: torch.Tensor) -> torch.Tensor:
    """For a real vocabulary's logits of a long text, which every process would hold several times over."""
    if tensor.ndim != 3 or tensor.numel() <= _MOST_LOGITS:
        return tensor
    if not all(abs(float(end)) <= MASK_MAGNITUDE for end in tensor.aminmax()):
        # The masks of banned tokens would drown the other logits.
        tensor = torch.where(tensor.abs() > MASK_MAGNITUDE, tensor.sign(), tensor)
    return torch.unflatten(condensed(tensor.flatten(0, 1)), 0, tensor.shape[:2])


def main_value(values: Mapping[str, Any]) -> str | None:
    """The first float tensor that is more than a loss."""
    tensors = {name: value.tensor if isinstance(value, Measured) else value for name, value in values.items()}
    floats = [name for name, item in tensors.items() if isinstance(item, torch.Tensor) and item.is_floating_point()]
    return next((name for name in floats if tensors[name].numel() > 1), floats[0] if floats else None)
