"""One drawn fault, as the options of a parallelizer and in words."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from shardparity.config.base import Section
from shardparity.selftest.mutants.conditions import Condition

_PLACES = {
    "output": "the output of {}",
    "gradient": "the gradient through {}",
    "weight": "the gradient of {}",
    "argument": "the argument {}",
}
_CORRUPTIONS = {
    "scaled": "scaled by {factor:g}",
    "zeroed": "zeroed",
    "shifted": "shifted by one token",
    "last-row-lost": "its last row is lost",
    "last-token-lost": "its last token is lost",
    "half-lost": "half of its features are lost",
    "float16": "rounded to float16",
    "bfloat16": "rounded to bfloat16",
    "dropped": "dropped",
}


class BrokenMutantError(Exception):
    """A mutant's own code raised, which says nothing about the checks."""


def _a_condition(text: str) -> str:
    Condition.parse(text)
    return text


class Mutant(Section):
    place: Literal["output", "gradient", "weight", "argument"]
    target: str
    """A module, a weight or an argument. `*` stands for every layer's number, and the model itself has no name."""
    corruption: Literal[
        "scaled", "zeroed", "shifted", "last-row-lost", "last-token-lost", "half-lost", "float16", "bfloat16", "dropped"
    ]
    factor: float = 1
    axis: int = Field(0, ge=0)
    """Of the rows or tokens that the corruption names."""
    rank: int | None = Field(None, ge=0)
    when: tuple[Annotated[str, AfterValidator(_a_condition)], ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def conditions(self) -> list[Condition]:
        return [Condition.parse(text) for text in self.when]

    @property
    def needs_backward(self) -> bool:
        return self.place in ("gradient", "weight")

    @property
    def in_words(self) -> dict[str, str]:
        ranks = "every rank" if self.rank is None else f"rank {self.rank}"
        return {
            "place": f"{_PLACES[self.place].format(self.target or 'the model')}, on {ranks}",
            "corruption": _CORRUPTIONS[self.corruption].format(factor=self.factor),
            "condition": " and ".join(map(str, self.conditions)) or "always",
        }


@dataclass(frozen=True)
class Witnessed:
    mutant: Mutant
    witness: str
    """The call on which it changes something, and what it changes."""
    is_broken: bool = False
