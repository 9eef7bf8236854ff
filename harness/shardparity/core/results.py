"""What a case came to."""

import math
import re
from enum import StrEnum
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from shardparity.core.case import Case


class Outcome(StrEnum):
    PASS = "pass"
    MISMATCH = "mismatch"
    ERROR = "error"
    TIMEOUT = "timeout"
    UNSUPPORTED = "unsupported"
    UNAVAILABLE = "unavailable"
    INCONCLUSIVE = "inconclusive"

    @property
    def is_skip(self) -> bool:
        return self in (Outcome.UNSUPPORTED, Outcome.UNAVAILABLE)


Finite = Annotated[float | None, AfterValidator(lambda x: x if x is not None and math.isfinite(x) else None)]
# An exception's text may hold lone surrogates, which no UTF-8 file can.
Text = Annotated[str, AfterValidator(lambda text: text.encode(errors="backslashreplace").decode())]


def kind_of(value: str) -> str:
    """A value's name with `*` for its numbers, so that every layer's is the same."""
    return re.sub(r"\b\d+\b", "*", value)


class Finding(BaseModel):
    """One value on one rank, and how it stands against the reference."""

    value: Text
    rank: int
    message: Text
    position: list[int] | None = None
    ratio: Finite = None
    error: Finite = None
    noise: Finite = None

    def __str__(self) -> str:
        return f"{self.value} on rank {self.rank}: {self.message}"


class Evidence(BaseModel):
    """What the ranks held while the model was split."""

    whole_bytes: int
    rank_bytes: list[int]
    left_whole: list[str]
    """Modules whose weights every rank holds in full."""


class Cost(BaseModel):
    """Of the check itself, on the rank where it was highest."""

    seconds: float
    peak_bytes: int | None
    """Above what the rank held when the check began."""


class Diagnosis(BaseModel):
    """Where a mismatch begins, and what it looks like."""

    module: Text | None = None
    """Empty for the model's own `forward`."""
    parameter: Text | None = None
    message: Text = ""
    changed: dict[Text, Text] = {}
    """The weights and buffers that differ before anything is computed, and how."""
    patterns: dict[str, Text] = {}
    """By name, with the particulars."""


class Verdict(BaseModel):
    outcome: Outcome
    message: Text = ""
    ratio: Finite = None
    error: Finite = None
    noise: Finite = None
    limit: Finite = None
    main_error: Finite = None
    main_noise: Finite = None
    device_ratio: Finite = None
    """An accelerator's unsplit error, over the CPU's noise."""
    values: int = 0
    """How many values were compared on each rank."""
    findings: list[Finding] = []
    wrong: list[Text] = []
    """The name of every value that differs, with `*` for the numbers in it."""
    diagnosis: Diagnosis | None = None
    blind: list[str] = []
    by_layer: dict[Text, Finite] = {}
    """For a mismatch, the worst ratio among each layer's values."""
    evidence: Evidence | None = None
    cost: Cost | None = None
    shared_devices: bool = False
    attention: Text | None = None
    notes: list[Text] = []
    details: Text = ""
    """Tracebacks, stacks and output of the ranks."""


class Result(Verdict):
    id: Text
    model: str
    model_type: str
    task: str
    source: str
    location: Text
    parallelizer: Text
    plan: dict[str, int]
    plan_options: dict[str, Any]
    options: dict[str, Any]
    check: str
    variant: str
    dtype: str
    seed: int
    expected: bool
    expectation: Text | None = None
    """The reason of the known failure that the case was listed as."""
    seconds: float
    command: Text
    script: Text | None = None
    """The file that shows the fault without the harness, where one was asked for."""

    @classmethod
    def of(cls, case: Case, verdict: Verdict, seconds: float) -> "Result":
        settings, outcome = case.settings, verdict.outcome
        return cls(
            **dict(verdict) | {"notes": [*case.notes, *verdict.notes]},
            id=case.id,
            model=case.spec.class_name,
            model_type=case.spec.model_type,
            task=case.spec.task,
            source=case.spec.source,
            location=case.spec.location,
            parallelizer=settings.parallelizer,
            plan=case.plan.degrees,
            plan_options=case.plan.options,
            options=case.options,
            check=case.check,
            variant=case.variant,
            dtype=settings.dtype,
            seed=settings.seed,
            expected=outcome is Outcome.PASS or (outcome.is_skip and not settings.strict),
            seconds=round(seconds, 3),
            command=case.command,
        )
