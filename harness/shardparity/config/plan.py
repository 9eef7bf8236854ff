"""How a model is to be split."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shardparity.config.base import CommaSeparated, Integer, Section, folded

AXES = ("pp", "dp", "fsdp", "ep", "tp")
REPLICA_AXES = ("dp", "fsdp")
"""Along these, ranks work on different rows."""

End = Literal["embedding", "projection"]
ENDS: tuple[End, ...] = ("embedding", "projection")

Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble"]

_MESH = frozenset([*AXES, "axes"])
_PER_STAGE = ("layers_per_stage", *(f"{end}_slices_per_stage" for end in ENDS))

Degree = Annotated[Integer, Field(ge=1)]
SlicesPerStage = Annotated[tuple[Annotated[Integer, Field(ge=0)], ...], CommaSeparated]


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
    schedule: Annotated[Schedule | None, BeforeValidator(folded)] = None
    embedding_slices: Degree | None = None
    embedding_slices_per_stage: SlicesPerStage | None = None
    projection_slices: Degree | None = None
    projection_slices_per_stage: SlicesPerStage | None = None
    inference: "Plan | None" = None
    """What differs for inference."""

    @model_validator(mode="before")
    @classmethod
    def _cp_is_an_axis(cls, values: Any) -> Any:
        if not (isinstance(values, Mapping) and "cp" in values and isinstance(values.get("axes", {}), Mapping)):
            return values
        if "cp" in values.get("axes", {}):
            raise ValueError("cp is given twice, as a degree and as an axis; keep one")
        others = {name: value for name, value in values.items() if name != "cp"}
        return others | {"axes": {**values.get("axes", {}), "cp": values["cp"]}}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.axes:
            if name in AXES or not name.isidentifier():
                raise ValueError(f"'{name}' cannot name a further axis; use a word other than {', '.join(AXES)}")
        for end in ENDS:
            per_stage = self.slices_per_stage(end)
            if per_stage is not None and getattr(self, f"{end}_slices") is not None:
                raise ValueError(f"{end}_slices and {end}_slices_per_stage are both given; keep one")
            if per_stage is not None and not any(per_stage):
                raise ValueError(f"{end}_slices_per_stage has no slice; give some stage one or more")
        if self.inference and self.inference.inference:
            raise ValueError("the inference settings have inference settings of their own; remove those")
        # A plan with no degree is completed later, from the command's default or the profile.
        for plan in (self, self.inference) if self.names_mesh else ():
            for name in _PER_STAGE if plan is self or (plan and not plan.names_mesh) else ():
                chunks = (plan if plan and plan.schedule else self).stages_a_rank if name == "layers_per_stage" else 1
                if (entries := getattr(plan, name)) is not None and len(entries) != self.pp * chunks:
                    wanted = "one entry a stage" if chunks == 1 else f"{chunks} entries a rank, for this schedule"
                    raise ValueError(f"{name} has {len(entries)} entries but pp is {self.pp}; give {wanted}")
        if self.schedule and self.names_mesh and self.pp == 1:
            raise ValueError("a schedule is for a pipeline; give a pp above 1, or remove it")
        return self

    @property
    def degrees(self) -> dict[str, int]:
        """The mesh: each axis with a degree above 1, outermost first."""
        every = {axis: getattr(self, axis) for axis in AXES} | dict(sorted(self.axes.items()))
        return {axis: degree for axis, degree in every.items() if degree > 1}

    @property
    def further_axes(self) -> list[str]:
        return [axis for axis in self.degrees if axis not in AXES]

    @property
    def cp(self) -> int:
        return self.axes.get("cp", 1)

    @property
    def options(self) -> dict[str, Any]:
        """Everything that was set beside the degrees."""
        return self.model_dump(mode="json", exclude=set(_MESH), exclude_unset=True, exclude_none=True)

    @property
    def world_size(self) -> int:
        return math.prod(self.degrees.values())

    @property
    def replicas(self) -> int:
        return self.dp * self.fsdp

    @property
    def stages_a_rank(self) -> int:
        return 2 if self.schedule in ("interleaved", "zero-bubble") else 1

    @property
    def microbatches_a_pass(self) -> int:
        """In training, how many micro-batches go through the pipeline together."""
        return (self.microbatches or self.pp) if self.pp > 1 else 1

    @property
    def names_mesh(self) -> bool:
        """Whether any degree was given, if only a 1."""
        return bool(self.model_fields_set & _MESH)

    @property
    def splits(self) -> bool:
        return bool(self.degrees) or any(self.slices(end) > 1 for end in ENDS)

    def slices(self, end: End) -> int:
        """In how many slices the embedding or the output projection is computed."""
        return getattr(self, f"{end}_slices") or sum(self.slices_per_stage(end) or [1])

    def slices_per_stage(self, end: End) -> tuple[int, ...] | None:
        entries: tuple[int, ...] | None = getattr(self, f"{end}_slices_per_stage")
        return entries

    def replace(self, **changes: Any) -> "Plan":
        return Plan.parse(self.model_dump(exclude_unset=True) | changes, "plan")

    def overlaid(self, other: "Plan", source: str = "plan") -> "Plan":
        """With what `other` sets in place of this plan's own. Its degrees, if it gives any, are the whole mesh."""
        changes = other.model_dump(exclude_unset=True)
        dropped = set(_MESH) if other.names_mesh else set()
        if other.names_mesh and self.names_mesh:
            dropped |= {"inference", *(_PER_STAGE if other.pp != self.pp else ())}
            dropped |= {"schedule"} if other.pp == 1 else set()
        for ways in ({f"{end}_slices", f"{end}_slices_per_stage"} for end in ENDS):
            dropped |= ways if ways & changes.keys() else set()
        return Plan.parse(self.model_dump(exclude_unset=True, exclude=dropped) | changes, source)

    def for_training(self) -> "Plan":
        return Plan.parse(self.model_dump(exclude_unset=True, exclude={"inference"}), "plan")

    def for_inference(self) -> "Plan":
        return self.for_training().overlaid(self.inference) if self.inference else self

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        parts = [f"{axis}{degree}" for axis, degree in self.degrees.items()] or ["unsplit"]
        return "+".join(parts + [f"{name}={compact(value)}" for name, value in self.options.items()])


def compact(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
