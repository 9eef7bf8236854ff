"""What a stage makes of one step, and of all steps. It imports no torch."""

from dataclasses import dataclass, field

PASS, MISMATCH, ERROR, SKIP, NOTHING = "pass", "mismatch", "error", "unsupported", "nothing"


@dataclass
class Difference:
    value: str
    rank: int
    message: str
    ratio: float | None = None


@dataclass
class Judged:
    """`NOTHING` is a step that gave the stage nothing to judge. It is a skip only if every step is such."""

    outcome: str
    message: str = ""
    ratio: float | None = None
    limit: float | None = None
    values: int = 0
    differences: list[Difference] = field(default_factory=list)
    blind: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    step: int = 0
    label_weights: list[list[float]] = field(default_factory=list)
    """By replica and backward pass, over the weight that one device gives a label."""


def mismatch(value: str, rank: int, message: str) -> Judged:
    return Judged(MISMATCH, message, values=1, differences=[Difference(value, rank, message)])


def figure(number: float) -> str:
    """Three digits, or as many as tell it from 1."""
    digits = next((count for count in range(3, 8) if f"{number:.{count}g}" != "1"), 3)
    text = f"{number:.{digits}g}"
    return f"{text}.0" if text.isdigit() and len(text) < 3 else text


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
