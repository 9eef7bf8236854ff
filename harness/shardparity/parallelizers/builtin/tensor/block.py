"""A module with a policy that fits it: which weights are cut, and how."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardparity.catalog.embedding_and_head import Slot
from shardparity.parallelizers.builtin.tensor.policy import OPTIONAL, ROW_ROLES, Policy
from shardparity.parallelizers.builtin.tensor.shards import Cut


class MisfitError(Exception):
    """The module is not of the kind that the policy describes."""


@dataclass(eq=False)
class Part:
    """A layer that is split, or a weight that the block's own code computes with."""

    name: str
    role: str
    layer: nn.Module | None
    cuts: dict[Slot, Cut]
    width: int
    """Of the axis that is split, for one of the projections that it may hold."""
    heads: int | None = None
    """Of a key or value layer."""


@dataclass(eq=False)
class Block:
    path: str
    module: nn.Module
    policy: Policy
    parts: list[Part]
    heads: int | None
    inner: list[Slot] = field(default_factory=list)

    @classmethod
    def fit(cls, path: str, module: nn.Module, policy: Policy) -> "Block":
        lineage = type(module).__mro__
        if policy.classes and not any(
            wanted is kind or (isinstance(wanted, str) and fnmatchcase(kind.__name__, wanted))
            for wanted in policy.classes
            for kind in lineage
        ):
            raise MisfitError("it is of another class")
        parts = [
            _part(module, policy, role, name.removesuffix(OPTIONAL))
            for role, names in policy.roles.items()
            for name in names
            if not name.endswith(OPTIONAL) or attribute(module, name.removesuffix(OPTIONAL)) is not None
        ]
        block = cls(path, module, policy, parts, _count_heads(module, policy, parts))
        for name in policy.inner:
            if isinstance(child := attribute(module, name), nn.Module):
                block.inner += [Slot.at(child, own) for own, _ in child.named_parameters()]
        return block

    @property
    def cuts(self) -> dict[Slot, Cut]:
        return {slot: cut for part in self.parts for slot, cut in part.cuts.items()}

    def reason_to_stay_whole(self) -> str | None:
        for name, reason in self.policy.whole_if.items():
            if attribute(self.module, name) or any(getattr(part.layer, name, None) for part in self.parts):
                return reason
        if self.policy.is_one_width and len({part.width for part in self.parts if part.role != "gathered"}) > 1:
            return "its first layer is wider than its second, in a layout that no policy describes"
        if strangers := list(self._strangers()):
            return f"{strangers[0]} spans what the policy '{self.policy.name}' splits, and has no role in it"
        return None

    def obstacle(self, ranks: int) -> str | None:
        """Why this many ranks do not divide the block."""
        if self.heads and self.heads % ranks:
            return f"the {self.heads} heads of {self.path}"
        for part in self.parts:
            if part.heads:
                if part.heads % ranks and ranks % part.heads:
                    return f"the {part.heads} key-value heads of {self.path}"
            elif part.width % ranks:
                return f"the {part.width} features of {self.path}.{part.name}"
            elif (groups := getattr(part.layer, "groups", 1)) > 1 and groups % ranks:
                return f"the {groups} groups of {self.path}.{part.name}"
        return None

    def _strangers(self) -> Iterator[str]:
        """Weights beside the split ones that may lie between column and row, where they would see a part alone."""
        widths = {part.width for part in self.parts if part.role in ("column", "row")} | {self.heads}
        if widths == {None} and not self.policy.summed:
            return
        families = {""} | {part.name.rpartition(".")[0] for part in self.parts}
        biases = {Slot(part.layer, "bias") for part in self.parts if part.layer is not None}
        for name, weight in self.module.named_parameters():
            slot, owner = Slot.at(self.module, name), name.rpartition(".")[0]
            is_leaf = not any(next(child.parameters(), None) is not None for child in slot.module.children())
            is_near = owner in families or (is_leaf and owner.rpartition(".")[0] in families)
            if not is_near or slot in self.cuts or slot in biases or owner in self.policy.outer:
                continue
            spans = weight.numel() in widths or self.policy.summed
            if spans or (self.heads and slot not in self.inner):
                yield name


def attribute(module: Any, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)


def _part(module: nn.Module, policy: Policy, role: str, name: str) -> Part:
    found = attribute(module, name)
    if isinstance(found, nn.Parameter) and role in ("column", "row", "weights"):
        if found.ndim > 2 and role != "weights" and name not in policy.axes:
            raise MisfitError(f"{name} is a stack of matrices, so its axis must be given")
        layer, axes = None, {name: policy.axes.get(name, 0)}
    elif isinstance(found, nn.Module) and found._parameters.get("weight") is not None and role != "weights":
        layer, axes = found, {f"{name}.weight": policy.axes.get(name, _usual_axis(found, role, name, policy))}
        if role not in ROW_ROLES and found._parameters.get("bias") is not None:
            axes[f"{name}.bias"] = 0
    else:
        raise MisfitError(f"it has no {'weight' if role == 'weights' else 'layer'} {name}")

    cuts = {}
    for path, axis in axes.items():
        slot, count = Slot.at(module, path), policy.fused.get(path, policy.fused.get(name, 1))
        count = attribute(module, count) if isinstance(count, str) else count
        if not (isinstance(count, int) and count > 0 and -slot.weight.ndim <= axis < slot.weight.ndim):
            raise MisfitError(f"{path} has no axis {axis}, or no count of fused parts")
        if slot.weight.shape[axis] % count:
            raise MisfitError(f"{path} does not consist of {count} equal parts")
        cuts[slot] = Cut(axis % slot.weight.ndim, count)
    slot, cut = next(iter(cuts.items()))
    return Part(name, role, layer, cuts, slot.weight.shape[cut.axis] // cut.parts)


def _usual_axis(layer: Any, role: str, name: str, policy: Policy) -> int:
    is_convolution = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    if name not in policy.axes and layer.weight.ndim != 2 and not (is_convolution and role not in ROW_ROLES):
        raise MisfitError(f"{name} is not a linear layer, so its axis must be given")
    # Conv1D and an embedding keep their outputs on the second axis.
    return int((role in ROW_ROLES) != isinstance(layer, Conv1D | nn.Embedding))


def _count_heads(module: nn.Module, policy: Policy, parts: list[Part]) -> int | None:
    counting = policy.heads or policy.head_size
    if counting is None:
        return None
    value = attribute(module, counting)
    if not (isinstance(value, int) and value > 0):
        raise MisfitError(f"it has no attribute {counting}")
    rows = [part.width for part in parts if part.role == "row"]
    if not rows or (not policy.heads and rows[0] % value):
        raise MisfitError(f"it has no row layer whose width is a multiple of {counting}")
    heads = value if policy.heads else rows[0] // value
    for part in parts:
        if part.name in policy.key_value:
            part.heads = math.ceil(part.width * heads / rows[0])
    return heads
