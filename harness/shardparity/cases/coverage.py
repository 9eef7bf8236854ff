"""What `shardparity list` shows of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from shardparity.cases.spec import ModelSpec, Task
from shardparity.config.base import Section, one_of
from shardparity.config.plan import AXES

NO_EXPERTS = "the model has no experts to split along ep"


@dataclass(frozen=True)
class TensorCoverage:
    policies: tuple[str, ...]
    sizes: tuple[int, ...]
    """The degrees that divide the model. A tiny one grows to fit others."""
    share: float | None
    """Of the blocks' weights, what one of two ranks holds. None where two do not divide it."""
    whole: dict[str, list[str]]
    """For each reason, the matrices and layers that stay whole on every rank. `*` stands for any layer's number."""


@dataclass(frozen=True)
class Coverage:
    """What came of building and calling the first class of a model type."""

    classes: tuple[ModelSpec, ...]
    reason: str | None = None
    """Why it is not covered."""
    uses_a_recipe: bool = False
    declined: dict[str, str] = field(default_factory=dict)
    """For each axis that the built-in parallelizer does not split it along, why."""
    notes: tuple[str, ...] = ()
    tensor: TensorCoverage | str | None = None

    @property
    def splits(self) -> list[str]:
        return [] if self.reason else [axis for axis in AXES if axis not in self.declined]


class Filters(Section):
    task: Annotated[str, one_of(tuple(Task))] | None = None
    match: str = ""
    only: Annotated[str, one_of(("covered", "uncovered", "recipe", *AXES))] | None = None

    def takes(self, classes: Sequence[ModelSpec]) -> bool:
        """What can be said before a model is built."""
        names = " ".join(f"{spec.model_type} {spec.class_name}" for spec in classes)
        return self.match.lower() in names.lower() and (
            not self.task or any(spec.task == self.task for spec in classes)
        )

    def shows(self, coverage: Coverage) -> bool:
        marks = ["uncovered" if coverage.reason else "covered", *["recipe"] * coverage.uses_a_recipe, *coverage.splits]
        return self.only in (None, *marks)
