"""Runs a training command under the recorder, stops it, and has its records judged."""

import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from shardparity import audit
from shardparity.audit.exchange import PACKAGE, Exchange, Progress, Request
from shardparity.config.audit import Audit
from shardparity.processes.script import Script
from shardparity.results.audits import audit_environment, audit_results
from shardparity.results.expectations import Expectations
from shardparity.results.result import Failure, Outcome, Result
from shardparity.system.cleanup import hold, remove_folder
from shardparity.system.files import writing
from shardparity.system.memory import GIB, free_memory

Say = Callable[[str], None]
_PREFIX = "shardparity-audit-"
_POLL_SECONDS = 0.1
_JUDGE = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {PACKAGE}.judge as j; j.main(sys.argv[2:])"


@dataclass
class Findings:
    found: dict[str, Any] = field(default_factory=dict)
    """What the judge wrote."""
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)
    is_judged_elsewhere: bool = False


def audit_run(settings: Audit, expectations: Expectations, say: Say) -> tuple[dict[str, Any], list[Result]] | None:
    """The environment and the results. None on a machine that leaves the verdict to rank 0's."""
    began, findings = time.monotonic(), _findings(settings, say)
    if findings.is_judged_elsewhere:
        return None
    environment = audit_environment(settings, findings.found)
    results = audit_results(settings, findings.found, findings.failure, findings.notes, time.monotonic() - began)
    return environment, [expectations.judge(result, environment) for result in results]


def _findings(settings: Audit, say: Say) -> Findings:
    with _exchange(settings) as exchange:
        watch = _Watch(settings, exchange, say)
        script = Script(settings.command, exchange, "script.log", exchange.root / "path")
        try:
            findings = watch.until_stopped(script)
        finally:
            exchange.tell("stop", True)
            script.kill()
        if watch.is_follower:
            return watch.until_judged(findings)
        try:
            if watch.steps and not exchange.read("gap"):
                _judge(settings, watch, findings)
        finally:
            for other in watch.exchanges[1:]:
                with contextlib.suppress(OSError):
                    other.tell("judged", True)
        return findings


@contextlib.contextmanager
def _exchange(settings: Audit) -> Iterator[Exchange]:
    with writing(settings.folder or "a temporary folder", "name another --folder", verb="make"):
        if settings.folder:
            Path(settings.folder).mkdir(parents=True, exist_ok=True)
        exchange = Exchange(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=settings.folder)).resolve())
    hold(root := exchange.root)
    try:
        with writing(root, "name another --folder"):
            for source, target in ((audit, f"path/{PACKAGE}"), (cloudpickle, "spare/cloudpickle")):
                shutil.copytree(source.__path__[0], root / target, ignore=shutil.ignore_patterns("__pycache__"))
            (root / "path" / PACKAGE / "boot.py").rename(root / "path/sitecustomize.py")
            for folder in (exchange.processes, exchange.tensors, exchange.stacks):
                folder.mkdir()
            exchange.tell(
                "request", Request(settings.steps, settings.memory * GIB if settings.memory else free_memory())
            )
        yield exchange
    finally:
        remove_folder(root)


class _Watch:
    """Over the ranks of one job. On several machines, each has an audit, and all of them write to one folder."""

    def __init__(self, settings: Audit, exchange: Exchange, say: Say) -> None:
        self.exchanges, self.ranks = [exchange], list[Progress]()
        self._settings, self._own, self._say = settings, exchange, say
        self._began = (exchange.root / "request.json").stat().st_mtime
        self._has_said = False

    @property
    def steps(self) -> int:
        """That every rank has recorded."""
        is_whole = self.ranks and len(self.ranks) == self.ranks[0].size
        return min(rank.steps for rank in self.ranks) if is_whole else 0

    @property
    def is_follower(self) -> bool:
        own = [rank.rank for rank in self._own.progress()]
        return bool(own) and 0 not in own and len(self.exchanges) > 1

    def until_stopped(self, script: Script) -> Findings:
        since, steps, unrecorded = time.monotonic(), 0, set[int]()
        while True:
            # Read first, since all that the ranks wrote is there once the command has ended.
            status = script.status
            self._look()
            if findings := self._end(script, status):
                return findings
            earlier, unrecorded = unrecorded, set() if self.ranks else script.unrecorded()
            if earlier & unrecorded:
                why = "keep PYTHONPATH as it is given, adding to it if need be, and run Python without -I, -E or -S"
                return Findings(failure=Failure(Outcome.ERROR, f"the script runs without the recorder; {why}"))
            if self.steps > steps:
                since, steps = time.monotonic(), self.steps
            if time.monotonic() - since > self._settings.timeout:
                message = f"the script took no optimizer step in {self._settings.timeout:g} s{self._after()}"
                details = "\n".join(filter(None, [script.stacks(), script.output()]))
                return Findings(failure=Failure(Outcome.TIMEOUT, f"{message}; if it is slow, raise --timeout", details))
            script.processes()
            time.sleep(_POLL_SECONDS)

    def until_judged(self, findings: Findings) -> Findings:
        """The records must stay until the first machine has read them."""
        leader = next((each for each in self.exchanges if any(rank.rank == 0 for rank in each.progress())), None)
        while leader and leader.root.exists() and not self._own.read("judged"):
            time.sleep(_POLL_SECONDS)
        findings.is_judged_elsewhere = not findings.failure or bool(self._own.read("judged"))
        return findings

    def _look(self) -> None:
        own = self._own.progress()
        if own and self._settings.folder and len(own) < own[0].size:
            others = [Exchange(path) for path in self._own.root.parent.glob(f"{_PREFIX}*")]
            self.exchanges += [each for each in others if each not in self.exchanges and self._is_of_job(each, own[0])]
        self.ranks = sorted((rank for each in self.exchanges for rank in each.progress()), key=lambda rank: rank.rank)
        if not self._has_said and (reason := next((rank.no_replay for rank in self.ranks if rank.no_replay), "")):
            self._has_said = True
            self._say(f"there will be no replay: {reason}")

    def _is_of_job(self, other: Exchange, own: Progress) -> bool:
        """The times are those of the shared folder, so the machines' clocks need not agree."""
        with contextlib.suppress(OSError):
            is_new = any(path.stat().st_mtime >= self._began for path in other.root.glob("rank-*.json"))
            return is_new and all((rank.job, rank.size) == (own.job, own.size) for rank in other.progress())
        return False

    def _end(self, script: Script, status: int | None) -> Findings | None:
        asked = self._settings.steps
        if gap := next(filter(None, (each.read("gap") for each in self.exchanges)), None):
            self._own.tell("gap", gap)
            return Findings(failure=Failure(Outcome.UNSUPPORTED, gap))
        if self.steps >= asked and all(rank.is_over for rank in self.ranks):
            return Findings()
        halt = next(filter(None, (each.halt() for each in self.exchanges)), None)
        if halt and not halt.steps:
            message = f"the script was stopped before its first step, since {halt.message}; send its output elsewhere"
            return Findings(failure=Failure(Outcome.ERROR, message))
        if halt and self.steps >= halt.steps:
            return Findings(notes=[f"the script was stopped after {self.steps} of {asked} steps, since {halt.message}"])
        is_waiting = len(self.exchanges) > 1 and not all(rank.is_over for rank in self.ranks)
        # A launcher in the background may outlive the command.
        if status is None or (status == 0 and (is_waiting or (script.processes() and not self.steps))):
            return None
        if status:
            how = f"ended with status {status}" if status > 0 else f"was killed by signal {-status}"
            message = ": ".join(filter(None, [f"the script {how}{self._after()}", script.cause()]))
            return Findings(failure=Failure(Outcome.ERROR, message, script.output()))
        if self.steps:
            return Findings(notes=[f"the script ended after {self.steps} of {asked} steps"])
        message = f"the script ended with no step of a torch optimizer{self._after()}"
        return Findings(failure=Failure(Outcome.ERROR, message, script.output()))

    def _after(self) -> str:
        if self.ranks and len(self.ranks) < self.ranks[0].size:
            seen = f"only {len(self.ranks)} of its {self.ranks[0].size} ranks were seen"
            return f" ({seen}; on several machines, give each audit the same shared --folder)"
        if len({rank.steps for rank in self.ranks}) > 1:
            return f" (steps by rank: {', '.join(str(rank.steps) for rank in self.ranks)})"
        return f" after step {self.steps}" if self.steps else ""


def _judge(settings: Audit, watch: _Watch, findings: Findings) -> None:
    own, first = watch.exchanges[0], watch.ranks[0]
    folders = [str(each.root) for each in watch.exchanges]
    path = json.dumps([str(own.root / "path"), *first.path, str(own.root / "spare")])
    judge = Script([first.python, "-c", _JUDGE, path, *folders], own, "judge.log", None, first.directory)
    # Each step is replayed several times, and in float64.
    deadline = time.monotonic() + 10 * settings.timeout * watch.steps
    try:
        while judge.status is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 2)
        status = judge.status
    finally:
        judge.kill()
    findings.found = own.read("verdicts") or {}
    if status != 0 and not findings.failure:
        cause = (
            "it ran past ten times --timeout" if status is None else judge.cause() or "it may have run out of memory"
        )
        findings.failure = Failure(Outcome.ERROR, f"the audit's own judging failed: {cause}", judge.output())
