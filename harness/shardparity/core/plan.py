"""How a model is to be split."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from shardparity.core.section import CommaSeparated, Integer, Section

AXES = ("pp", "dp", "fsdp", "ep", "tp")
Degree = Annotated[Integer, Field(ge=1)]


class Plan(Section):
    """The degree of each kind of split, and its settings.

    `axes` names further mesh dimensions, for splits that only the user's parallelizer knows.
    """

    pp: Degree = 1
    dp: Degree = 1
    fsdp: Degree = 1
    ep: Degree = 1
    tp: Degree = 1
    axes: dict[str, Degree] = Field(default_factory=dict)
    microbatches: Degree | None = None
    layers_per_stage: Annotated[tuple[Annotated[Integer, Field(ge=-1)], ...], CommaSeparated] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.axes:
            if name in AXES or not name.isidentifier():
                raise ValueError(f"'{name}' cannot name a further axis; use a word other than {', '.join(AXES)}")
        # A plan with no degree is completed later, from the command's default or the profile.
        if self.degrees and self.layers_per_stage is not None and len(self.layers_per_stage) != self.pp:
            raise ValueError(
                f"layers_per_stage has {len(self.layers_per_stage)} entries but pp is {self.pp}; give one entry a stage"
            )
        return self

    @property
    def degrees(self) -> dict[str, int]:
        """The mesh: each axis with a degree above 1, outermost first."""
        every = {axis: getattr(self, axis) for axis in AXES} | dict(sorted(self.axes.items()))
        return {axis: degree for axis, degree in every.items() if degree > 1}

    @property
    def options(self) -> dict[str, Any]:
        """Everything that was set beside the degrees."""
        return self.model_dump(mode="json", exclude={*AXES, "axes"}, exclude_defaults=True)

    @property
    def world_size(self) -> int:
        return math.prod(self.degrees.values())

    def replace(self, **changes: Any) -> "Plan":
        return Plan.parse(self.model_dump(exclude_defaults=True) | changes, "plan")

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        parts = [f"{axis}{degree}" for axis, degree in self.degrees.items()] or ["unsplit"]
        return "+".join(parts + [f"{name}={compact(value)}" for name, value in self.options.items()])


def compact(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
