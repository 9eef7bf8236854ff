"""The parts of a qualification. Each needs nothing of the others, and yields what it finds as it goes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from shardparity.cases.case import Case
from shardparity.config.call_kinds import VARIED
from shardparity.config.settings import DTYPES, Settings
from shardparity.reporting.text import explanation
from shardparity.results.qualification import BAD_DEVICE, FaultRecord
from shardparity.results.result import Outcome, Result
from shardparity.run.session import Session
from shardparity.selftest.faults import Fault, planted_faults
from shardparity.selftest.report import DEFAULT_TIMEOUT
from shardparity.selftest.trial import Bench, Trial
from shardparity.system.errors import UsageError

DEFAULT_CHECKPOINT = "distilbert/distilgpt2"
_SHARDS = 2
_benches: dict[str, Bench] = {}


@dataclass(frozen=True)
class Skipped:
    why: str


Found = Result | FaultRecord | Skipped


class Part(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, flags: dict[str, Any], done: frozenset[str]) -> Iterator[Found]:
        """`done` has the ids of the cases that need not be run again."""


def all_parts(checkpoint: str | None) -> list[Part]:
    """The long ones come first, so that the processes end together."""
    quick = [QuickProfile(dtype, f"{shard + 1}/{_SHARDS}") for shard in range(_SHARDS) for dtype in DTYPES]
    faults = sorted(planted_faults(), key=lambda fault: not fault.stops)
    # A hang costs a timeout, and is the same in every dtype.
    planted = [Planted(dtype, fault) for dtype in DTYPES for fault in faults if dtype == DTYPES[0] or not fault.stops]
    return [Checkpoint(checkpoint), *quick, *map(BadDevice, DTYPES), *planted]


@dataclass(frozen=True)
class QuickProfile:
    dtype: str
    shard: str

    @property
    def name(self) -> str:
        return f"quick profile {self.shard} in {self.dtype}"

    def run(self, flags: dict[str, Any], done: frozenset[str]) -> Iterator[Found]:
        with _session(flags, dtype=self.dtype, shard=self.shard) as session:
            yield from _results(session, session.select().cases, done)


@dataclass(frozen=True)
class Checkpoint:
    model: str | None
    """None for the default, which a machine without a network may lack."""

    @property
    def name(self) -> str:
        return f"checkpoint {self.model or DEFAULT_CHECKPOINT}"

    def run(self, flags: dict[str, Any], done: frozenset[str]) -> Iterator[Found]:
        checks, is_named = "forward,gradients", self.model is not None
        with _session(flags, plan={"tp": 2}, checks=checks, strict=is_named) as session:
            try:
                for result in _results(session, session.select(self.model or DEFAULT_CHECKPOINT).cases, done):
                    yield Skipped(result.message) if result.outcome.is_skip and not is_named else result
            except UsageError as error:
                if is_named:
                    raise
                yield Skipped(f"{error}; or give --checkpoint FOLDER")


@dataclass(frozen=True)
class Planted:
    dtype: str
    fault: Fault

    @property
    def name(self) -> str:
        return f"fault {self.fault.name} in {self.dtype}"

    def run(self, flags: dict[str, Any], done: frozenset[str]) -> Iterator[Found]:
        own = flags | {"dtype": self.dtype} | ({"timeout": DEFAULT_TIMEOUT} if self.fault.stops else {})
        # Faults of one host share the runs of its right split.
        trial = _benches.setdefault(repr(own), Bench(own, with_usual_test=False)).try_fault(self.fault)
        failed = trial.control if trial.verdict == "false alarm" and trial.control else trial.results[-1]
        yield FaultRecord(
            name=self.fault.name,
            dtype=self.dtype,
            verdict=trial.verdict,
            ratio=_deciding_ratio(trial),
            is_named_rightly=trial.is_named_rightly if trial.is_caught and self.fault.names else None,
            message=explanation(failed),
        )


@dataclass(frozen=True)
class BadDevice:
    dtype: str

    @property
    def name(self) -> str:
        return f"fault {BAD_DEVICE} in {self.dtype}"

    def run(self, flags: dict[str, Any], done: frozenset[str]) -> Iterator[Found]:
        simulate = "shardparity.selftest.planted.device:NarrowProducts"
        with _session(flags, dtype=self.dtype, simulate=simulate, checks="forward", skip_calls=VARIED) as session:
            result = session.run(session.select("LlamaForCausalLM").cases[0])
        verdict = {Outcome.MISMATCH: "caught", Outcome.PASS: "missed"}.get(result.outcome, "broken")
        yield FaultRecord(
            name=BAD_DEVICE, dtype=self.dtype, verdict=verdict, ratio=result.device_ratio, message=explanation(result)
        )


def _session(flags: dict[str, Any], **own: Any) -> Session:
    """No config file is read, so that every machine runs the same."""
    return Session(Settings.parse(flags | own, "qualify"))


def _results(session: Session, cases: list[Case], done: frozenset[str]) -> Iterator[Result]:
    session.look_ahead(cases := [case for case in cases if case.id not in done])
    yield from map(session.run, cases)


def _deciding_ratio(trial: Trial) -> float | None:
    ratio, limit = max(((each.ratio or 0, each.limit or 0) for each in trial.results), default=(0, 0))
    return None if not ratio or (trial.control and ratio <= limit) else ratio
