"""What a case came to."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, Field

from shardparity.cases.case import Case
from shardparity.cases.command import command_for
from shardparity.config.call_kinds import NO_CALL, MarkedCall, how_to_do_without, keyed, unkeyed

AUDIT = "audit"
"""The `source` of an audit's results."""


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


Unreached = dict[str, dict[str, list[int]]]
"""Lines, by file and by function. A function that was never called has a 0 before its own."""


def unreached_by_all(runs: Sequence[Unreached]) -> Unreached:
    """A run that does not list a file reached nothing in it."""
    found: Unreached = {}
    for file in {file for run in runs for file in run}:
        first, *others = (run[file] for run in runs if file in run)
        left = {
            name: set(lines).intersection(*(each.get(name, ()) for each in others)) for name, lines in first.items()
        }
        found[file] = {name: sorted(lines) for name, lines in left.items() if any(lines)}
    return found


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
    call: Text = ""
    """The call that gave the value, in words."""

    @classmethod
    def about(cls, key: str, **fields: Any) -> "Finding":
        value, call = unkeyed(key)
        return cls(value=value, call=call, **fields)

    @property
    def key(self) -> str:
        """Among an observation's values."""
        return keyed(self.value, self.call)

    def __str__(self) -> str:
        return f"{self.value} on rank {self.rank}: {self.message}" + (f" [call: {self.call}]" if self.call else "")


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
    suspects: list[Text] = []
    """All that the wrong values point to alike."""
    message: Text = ""
    changed: dict[Text, Text] = {}
    """The weights and buffers that differ before anything is computed, and how."""
    patterns: dict[str, Text] = {}
    """By name, with the particulars."""


class Extent(NamedTuple):
    """Of the second run, which a diagnosis makes."""

    parts: int | None
    """How many parts of the check it takes. None for all."""
    is_traced: bool
    most_bytes: int
    """For each run's trace. Later values go unrecorded."""


class Verdict(BaseModel):
    outcome: Outcome
    message: Text = ""
    ratio: Finite = None
    error: Finite = None
    noise: Finite = None
    limit: Finite = None
    main_error: Finite = None
    main_noise: Finite = None
    may_be_chance: bool = Field(False, exclude=True)
    """Whether more runs of the unsplit model could clear a mismatch. It is not stored."""
    device_ratio: Finite = None
    """An accelerator's unsplit error, over the CPU's noise. In 16 bits, at least its median over the CPU's error."""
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
    calls: list[Text] = []
    """Those that were made, in words."""
    calls_left_out: dict[Text, Text] = {}
    """Those that the unsplit model cannot make, and why."""
    unreached: Unreached | None = None
    """With `--cover`."""
    notes: list[Text] = []
    details: Text = ""
    """Tracebacks, stacks and output of the ranks."""


class StepVerdict(BaseModel):
    """Of one stage of an audit."""

    step: int
    """0 for a stage that is of no one step."""
    outcome: Outcome
    ratio: Finite = None
    label_weights: list[list[Finite]] = []
    """By replica and backward pass, over what one device gives a label."""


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
    skip_calls: list[Text] = []
    dtype: str
    seed: int
    expected: bool
    expectation: Text | None = None
    """The reason of the known failure that the case was listed as."""
    seconds: float
    command: Text
    script: Text | None = None
    """The file that shows the fault without the harness, where one was asked for."""
    ran: dict[str, Text] = {}
    """What an audit saw the script run with."""
    steps: list[StepVerdict] = []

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
            skip_calls=list(settings.skip_calls),
            dtype=settings.dtype,
            seed=settings.seed,
            expected=outcome is Outcome.PASS or (outcome.is_skip and not settings.strict),
            seconds=round(seconds, 3),
            command=command_for(case),
        )


@dataclass(frozen=True)
class Failure:
    """What kept a case from running to its end."""

    outcome: Outcome
    message: str
    details: str = ""
    missing: Finding | None = None
    """What the twin lacks, where the check could not go on without it."""
    call: MarkedCall = NO_CALL

    def verdict(self, so_far: Verdict | None = None) -> Verdict:
        """What differed before the ranks failed is reported too, so that one fault does not mask another."""
        advice = how_to_do_without([self.missing.value]) if self.missing and self.call.is_varied else ""
        place = f" [call: {self.call.words}]{advice}" if advice else self.call
        own = Verdict(outcome=self.outcome, message=f"{self.message}{place}", details=self.details)
        if self.missing:
            known = so_far or own
            return known.model_copy(
                update={"findings": [*known.findings, self.missing], "wrong": [*known.wrong, self.missing.value]}
            )
        if not so_far or self.outcome.is_skip:
            return so_far or own
        if self.call.is_varied:
            # The split may not be meant for this call, and advice to skip it must not stand in for a wrong value.
            message = f"{so_far.message}. Later, {self.message} [call: {self.call.words}]"
            wrong = [*so_far.wrong, self.outcome.value]
            return so_far.model_copy(update={"message": message, "wrong": wrong, "details": self.details})
        return so_far.model_copy(update=own.model_dump(exclude_unset=True))
