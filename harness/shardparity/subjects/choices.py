"""What the reference's first run decides, and every later run follows: the other reference runs, and the twin."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

Value = TypeVar("Value")


@dataclass(frozen=True)
class Choice(Generic[Value]):
    name: str


@dataclass
class Choices:
    made: dict[Hashable, Any] = field(default_factory=dict)
    leads: bool = True

    def settle(self, choice: Choice[Value], own: Value, about: Hashable = None) -> Value:
        """The first run's value. Where there is none, `own`, which a reference run then leaves for the others."""
        look_up = self.made.setdefault if self.leads else self.made.get
        return cast(Value, look_up((choice, about), own))

    def get(self, choice: Choice[Value], about: Hashable = None) -> Value | None:
        return self.made.get((choice, about))

    def to_follow(self) -> "Choices":
        return Choices(self.made, leads=False)
