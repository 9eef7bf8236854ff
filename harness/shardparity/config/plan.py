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
    """How a model is split: the number of ranks along each axis of the mesh, and the settings of each split.

    In Python it is `Plan(pp=2, tp=2)`, and in a config the `[plan]` table. Degrees that are given as flags are the
    whole mesh. So `--tp 2` drops the file's `pp`, along with its settings per stage and for inference.
    """

    pp: Degree = 1
    """The number of pipeline stages."""
    dp: Degree = 1
    """The number of replicas that each hold all their weights."""
    fsdp: Degree = 1
    """The number of replicas that shard their weights."""
    ep: Degree = 1
    """The number of ranks that share out a layer's experts."""
    tp: Degree = 1
    """The number of tensor-parallel ranks."""
    axes: dict[str, Degree] = Field(default_factory=dict)
    """Further mesh axes by name, for splits that only your parallelizer knows. `cp = N`, or `--cp N`, is short for an
    axis called `cp`.
    """
    microbatches: Degree | None = None
    """How many micro-batches go through a pipeline together. By default, one per stage for a transformers model. Any
    other model gets one, since its rows may not be the first axis of each argument.
    """
    layers_per_stage: Annotated[tuple[Annotated[Integer, Field(ge=-1)], ...], CommaSeparated] | None = None
    """How many layers each stage gets, which may be none. Stages marked -1 share the rest, and later ones take any
    extra. So `[2, -1, -1]` cuts 9 layers into 2, 3 and 4. By default, every stage is marked -1.
    """
    schedule: Annotated[Schedule | None, BeforeValidator(folded)] = None
    """The order of a pipeline's forward and backward work in training, as in `torch.distributed.pipelining`: `gpipe`
    (the default), `1f1b`, `interleaved` or `zero-bubble`. With fewer micro-batches than stages, `1f1b` is `gpipe`. The
    last two deal two stages to each rank in turn, so `layers_per_stage` has two entries per rank. `zero-bubble`
    computes the gradients of inputs and of weights as separate work.
    """
    embedding_slices: Degree | None = None
    """Compute the embedding in this many [slices of the vocabulary](splits.md#serialized-layers), one after another."""
    embedding_slices_per_stage: SlicesPerStage | None = None
    """Instead, how many slices each stage holds and computes. `[1, 3]` makes four, with one on the first stage. A
    weight that is tied is spread once, so both of its uses must give each stage the same share.
    """
    projection_slices: Degree | None = None
    """The same as `embedding_slices`, for the output projection."""
    projection_slices_per_stage: SlicesPerStage | None = None
    """The same as `embedding_slices_per_stage`, for the output projection."""
    inference: "Plan | None" = None
    """The settings that differ for a model in eval mode, such as `{ tp = 4, embedding_slices = 1 }`. Degrees that are
    given here are the whole mesh. `forward` and `roundtrip` run under both plans, `generate` under this one, and the
    other checks under the plan for training.
    """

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
        """How many ranks the plan needs."""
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
        """The plan without its settings for inference."""
        return Plan.parse(self.model_dump(exclude_unset=True, exclude={"inference"}), "plan")

    def for_inference(self) -> "Plan":
        """The plan with its settings for inference applied."""
        return self.for_training().overlaid(self.inference) if self.inference else self

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        parts = [f"{axis}{degree}" for axis, degree in self.degrees.items()] or ["unsplit"]
        return "+".join(parts + [f"{name}={compact(value)}" for name, value in self.options.items()])


def compact(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
