"""Runs a check on a subject: as it is, or with every module traced for a diagnosis."""

import contextlib
from collections.abc import Sequence
from importlib import import_module
from typing import Protocol, cast

from torch import nn

from shardparity.compare.observation import Observation
from shardparity.diagnosis.changes import Before, Inventory
from shardparity.diagnosis.conclusion import Record
from shardparity.diagnosis.trace import Tracer
from shardparity.inputs.calls import Row
from shardparity.results.result import Extent
from shardparity.subjects.call_log import CheckHooks
from shardparity.subjects.subject import Subject


class CheckModule(Protocol):
    def observe(self, subject: Subject) -> Observation: ...

    def measured_by(self, other: Observation) -> Observation:
        """Only where its row has `noise_from`."""


def check_module(name: str) -> CheckModule:
    return cast(CheckModule, import_module(f"shardparity.checks.{name}"))


def varied_calls(name: str) -> Sequence[Row]:
    return getattr(check_module(name), "CALLS", ())


def trace(subject: Subject, extent: Extent) -> Record:
    """Takes the check as far as the end of that part."""
    subject.calls.hooks = hooks = _Tracing(subject, extent)
    with contextlib.suppress(_EnoughError):
        check_module(subject.case.check).observe(subject)
    return Record(hooks.tracer.episodes if hooks.tracer else [], hooks.inventory)


class _EnoughError(BaseException):
    """Not an Exception, which a check may take for a step that the model cannot make."""


class _Tracing(CheckHooks):
    def __init__(self, subject: Subject, extent: Extent) -> None:
        self._subject, self._parts, check = subject, extent.parts, subject.case.traits
        self._passes, self._stops_early = check.traced_passes if extent.is_traced else 0, check.diagnoses_first_twin
        self._most_bytes = extent.most_bytes
        self._before: Before | None = None
        self.tracer: Tracer | None = None
        self.inventory: Inventory | None = None

    def before_split(self, model: nn.Module) -> None:
        self.tracer = Tracer(model, self._passes, self._most_bytes)
        if not self._subject.is_reference:
            self._before = Before(self._subject.as_loaded(model))

    def after_split(self, twin: nn.Module) -> None:
        if self._before:
            self.inventory = self._before.inventory(twin, self._subject.shards(twin, None))
        if self._passes == 0 and self._stops_early:
            raise _EnoughError
        if self.tracer:
            self.tracer.attach(twin)

    def before_running(self) -> None:
        if self.tracer:
            if self._stops_early and len(self.tracer.episodes) == self._passes:
                raise _EnoughError
            self.tracer.begin_episode()

    def after_part(self, seen: Observation) -> None:
        if len(seen.parts) == self._parts:
            raise _EnoughError
