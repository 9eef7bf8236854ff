"""What a tensor-parallel policy declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError
from torch import nn

from shardparity.system.errors import UsageError

Names = tuple[str, ...]
OPTIONAL = "?"


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How the built-in tensor parallelism splits one kind of module.

    Names are paths from that module, such as `output.dense`. The policy fits a module that has every layer and weight
    named here, except those that end in `?`. A column or row layer may also be a bare weight that the module multiplies
    by.

    ```python
    # my_policies.py: shardparity check my_models:build --tp 2 --imports my_policies
    mixer = Policy(name="mixer", classes="Mixer", column="qkv", fused={"qkv": 3}, row="merge", heads="num_heads")
    register_policy(mixer)
    ```
    """

    name: str
    """What listings and notes call it."""
    classes: tuple[type[nn.Module] | str, ...] = ()
    """The classes, or patterns of class names, that it is for. With none, any that it fits."""

    column: Names = ()
    """Layers that are split by output feature. Each rank goes on with its own."""
    row: Names = ()
    """Layers that take each rank's own features, and whose outputs are summed."""
    gathered: Names = ()
    """Layers that are split by output feature, and give every rank the whole output."""
    scattered: Names = ()
    """Row layers whose input is whole."""
    row_then_cut: Names = ()
    """Row layers of whose summed output each rank goes on with its own part."""
    weights: Names = ()
    """Further weights with one entry for each head or feature, such as a position bias."""
    summed: bool = False
    """The module itself computes with `weights`, from whole inputs to a part of the sum."""
    axes: Mapping[str, int] = field(default_factory=dict)
    """The axis to split, where it is not torch's or Conv1D's. 0 for `weights` that are not named."""
    fused: Mapping[str, int | str] = field(default_factory=dict)
    """Layers or weights that hold several projections end to end: how many, or the attribute that says."""

    heads: str | None = None
    """The attribute that counts the heads. It is divided."""
    head_size: str | None = None
    """For a module with no such attribute, the one that gives a head's width."""
    key_value: Names = ()
    """The column layers that may have fewer heads than there are ranks."""
    divide: Names = ()
    """Further attributes to divide, where the module has them."""
    arguments: Mapping[str, int] = field(default_factory=dict)
    """Arguments with one entry per head, such as ALiBi, and their head axis."""
    common: Names = ()
    """Arguments that every head reads without a column layer, so that their gradients are summed."""
    attention_axes: tuple[int, ...] = (1,)
    """The head axis of each tensor of attention weights that the module returns."""
    mixing: Mapping[str, int] = field(default_factory=dict)
    """Methods that must see all heads, and the head axis of their scores and result."""
    reshapes_to_input: bool = False
    """The module's code reshapes the heads to the width of its input, which is whole."""
    draws_by_head: bool = False
    """The module draws a random tensor whose first axis is the heads."""
    is_reseeded: bool = False
    """In training, the model seeds torch from the clock before it calls the module."""
    drawing: Names = ()
    """Methods that draw for the heads in turn: one head per call, or a list for `num_heads` of them."""

    is_one_width: bool = False
    """It splits a module only if the column and row layers are equally wide."""
    inner: Names = ()
    """Modules between column and row whose weights stay whole, so that their gradients are summed."""
    outer: Mapping[str, str] = field(default_factory=dict)
    """Modules that see whole activations and stay whole, and why."""
    whole_if: Mapping[str, str] = field(default_factory=dict)
    """Attributes that rule the split out when they are set, and why."""

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(Policy).items():
            value = getattr(self, name)
            value = (value,) if get_origin(kind) is tuple and isinstance(value, str | type) else value
            try:
                object.__setattr__(self, name, _adapter(kind).validate_python(value))
            except ValidationError:
                raise UsageError(f"{name} of the policy '{self.name}' cannot be {value!r:.60}; correct it") from None
        if not self.parts:
            raise UsageError(f"the policy '{self.name}' splits nothing; name its column and row layers")
        if bool(self.column or self.scattered or self.summed) != bool(self.row or self.scattered or self.summed):
            raise UsageError(f"the policy '{self.name}' needs both column and row layers; name the others, too")
        if twice := [name for name in self.parts if self.parts.count(name) > 1]:
            raise UsageError(f"the policy '{self.name}' gives {twice[0]} two roles; keep one")
        for name in (*self.axes, *self.fused, *self.key_value):
            if not any(name in (part, f"{part}.weight", f"{part}.bias") for part in self.parts):
                raise UsageError(f"the policy '{self.name}' describes {name}, but does not split it; give it a role")

    @property
    def roles(self) -> dict[str, Names]:
        return {role: getattr(self, role) for role in ROLES}

    @property
    def parts(self) -> list[str]:
        return [name.removesuffix(OPTIONAL) for names in self.roles.values() for name in names]


ROLES = ("column", "row", "gathered", "scattered", "row_then_cut", "weights")
ROW_ROLES = ("row", "scattered", "row_then_cut")
