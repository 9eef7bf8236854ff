"""Takes one planted fault through the ordinary checks. They are told its parallelizer's name and nothing else."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shardparity.config.settings import Settings
from shardparity.processes.postmortem import JobFailedError
from shardparity.processes.remote import Remote
from shardparity.results.expectations import fits
from shardparity.results.result import Outcome, Result
from shardparity.run.session import Session
from shardparity.selftest.faults import Fault, full_name

if TYPE_CHECKING:
    from shardparity.selftest.usual_test import UsualTest

_USUAL_TEST: "Remote[UsualTest]" = Remote("shardparity.selftest.usual_test:UsualTest")
_CATCHES = (Outcome.MISMATCH, Outcome.ERROR, Outcome.TIMEOUT)


@dataclass
class Trial:
    fault: Fault
    results: list[Result]
    """Of each check in turn, up to the first that failed."""
    control: Result | None
    """That check, on the same split without the fault."""
    allclose: str

    @property
    def is_caught(self) -> bool:
        return self.control is not None and self.control.outcome is Outcome.PASS and not self.is_broken

    @property
    def is_broken(self) -> bool:
        last = self.results[-1]
        return last.outcome in (Outcome.ERROR, Outcome.TIMEOUT) and last.check not in self.fault.stops

    @property
    def is_excused(self) -> bool:
        return bool(self.fault.faint) and self.results[-1].dtype != "float32" and self.control is None

    @property
    def verdict(self) -> str:
        if self.is_broken:
            return "broken"
        if self.control:
            return "caught" if self.is_caught else "false alarm"
        return "excused" if self.is_excused else "missed"

    @property
    def named(self) -> str | None:
        diagnosis = self.results[-1].diagnosis
        return (diagnosis.module or diagnosis.parameter) if diagnosis else None

    @property
    def is_named_rightly(self) -> bool:
        return self.is_caught and fits(self.named or "", self.fault.names)


@dataclass
class Bench:
    flags: dict[str, Any]
    with_usual_test: bool = True
    environment: dict[str, Any] = field(default_factory=dict)
    _controls: dict[tuple[str, str], Any] = field(default_factory=dict)

    def try_fault(self, fault: Fault) -> Trial:
        results: list[Result] = []
        with Session(self._settings(fault, fault.planted)) as session:
            self.environment = session.environment
            for case in session.select(full_name(fault.host.model)).cases:
                results.append(session.run(case))
                if results[-1].outcome in _CATCHES:
                    break
            usual = _usual_test(session, fault) if self.with_usual_test else ""
        control = self._control(fault, results[-1].check) if results[-1].outcome in _CATCHES else None
        is_false = usual == "caught" and self._control(fault, "") != "missed"
        return Trial(fault, results, control, "false alarm" if is_false else usual)

    def _control(self, fault: Fault, check: str) -> Any:
        """The right split's result of that check, or without a check, what the usual test says of it."""
        key = (f"{fault.host} {fault.settings}", check)
        if key not in self._controls:
            with Session(self._settings(fault, fault.host.right, checks=check)) as session:
                cases = session.select(full_name(fault.host.model)).cases
                self._controls[key] = session.run(cases[0]) if check else _usual_test(session, fault)
        return self._controls[key]

    def _settings(self, fault: Fault, parallelizer: str, checks: str = "") -> Settings:
        own = {"parallelizer": full_name(parallelizer), "plan": fault.host.plan, "checks": checks}
        return Settings.parse(self.flags | fault.settings | own, "selftest")


def _usual_test(session: Session, fault: Fault) -> str:
    case = session.select(full_name(fault.host.model)).cases[0]
    try:
        return "missed" if all(session.on_ranks(_USUAL_TEST, lambda test: test.passes(), case)) else "caught"
    except JobFailedError as error:
        return error.outcome
