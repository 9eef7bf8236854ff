"""Explains a job that did not finish: the first cause, and where the other ranks stood."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile

from shardparity.processes.remote import Raised
from shardparity.results.result import Outcome
from shardparity.system.errors import UnavailableError, UnsupportedError, some_of

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+) in (?P<function>.+)')
_RAISED_IN = re.compile(r'File ".+", line \d+')
_ECHO = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")
_SHOWN_FRAMES = 12
_SHOWN_OUTPUT = 2000


class JobFailedError(Exception):
    def __init__(self, outcome: Outcome, message: str, details: str) -> None:
        super().__init__(message)
        self.outcome, self.details = outcome, details


@dataclass
class Fate:
    """What became of one worker."""

    name: str
    finished: bool = False
    raised: Raised | None = None
    exit_code: int | None = None
    stopped_for: str = ""
    """Why the harness killed it, if it did."""
    stack: str = ""
    output: str = ""
    dropped_bytes: int = 0
    sources: dict[str, str | None] = field(default_factory=dict)
    """The files that it has run or read."""

    @property
    def frames(self) -> list[re.Match[str]]:
        """The main thread's, innermost first. faulthandler prints that thread last."""
        return list(_FRAME.finditer(self.stack.strip().split("\n\n")[-1]))

    @property
    def is_waiting(self) -> bool:
        """In a collective, and so for some other rank."""
        within_torch = takewhile(lambda frame: "/torch/" in frame["file"], self.frames)
        return any("/torch/distributed/" in frame["file"] for frame in within_torch)

    @property
    def lost_a_peer(self) -> bool:
        return self.raised is not None and bool(_ECHO.search(self.raised.summary))

    @property
    def standing(self) -> str:
        flood = f", and had printed over {self.dropped_bytes // 2**20:,} MiB" if self.dropped_bytes else ""
        return self._end() + flood

    def _end(self) -> str:
        if self.stopped_for:
            return f"was stopped for {self.stopped_for}"
        if self.exit_code is not None:
            killed = self.exit_code < 0
            return (
                f"was killed by {_signal_name(-self.exit_code)}" if killed else f"exited with status {self.exit_code}"
            )
        if self.raised:
            return f"raised {self.raised.summary}"
        if self.finished:
            return "had finished"
        if not (frames := self.frames):
            return "did not answer"
        caller = next((frame for frame in frames if "/torch/" not in frame["file"]), frames[0])
        within = "" if caller is frames[0] else f"{frames[0]['function']}, called from "
        return f"stood in {within}{caller['function']} ({caller['file'].rpartition('/')[2]}:{caller['line']})"


def last_words(output: str) -> str:
    """After a crash, what came before Python's own long dump, and the innermost calls of the thread that crashed."""
    before, crashed, dump = output.rpartition("Fatal Python error")
    if not crashed:
        return output[-_SHOWN_OUTPUT:]
    frames = dump.partition("Current thread")[2].split("\n\n")[0].splitlines()[1 : _SHOWN_FRAMES + 1]
    return "\n".join([before[-_SHOWN_OUTPUT:].rstrip(), crashed + dump.partition("\n")[0], *frames]).strip()


def own_error(fates: list[Fate]) -> Exception | None:
    """An error that the harness gives a meaning. It never hides a rank's death, and a skip hides no exception."""
    raised = [fate.raised for fate in fates if fate.raised]
    own = [each.own for each in raised if each.own]
    failures = [error for error in own if not isinstance(error, UnavailableError | UnsupportedError)]
    if any(fate.exit_code is not None for fate in fates):
        return None
    return next(iter(failures or (own if len(own) == len(raised) else [])), None)


def explain(fates: list[Fate], timeout: float) -> JobFailedError:
    # A death makes its peers raise, and so goes before any exception.
    dead = [fate for fate in fates if fate.exit_code is not None]
    raised = sorted((fate for fate in fates if fate.raised), key=lambda fate: fate.raised.time if fate.raised else 0)
    cause = min(dead + raised, key=lambda fate: fate.lost_a_peer, default=None)
    # Those that wait in a collective are held up by one that does not.
    others = sorted((fate for fate in fates if fate is not cause), key=lambda fate: fate.is_waiting)
    echoes = {fate.name: echo for fate in others if cause and (echo := _echo(fate, cause))}
    alike: dict[str, list[str]] = defaultdict(list)
    for fate in others:
        alike[echoes.get(fate.name, fate.standing)].append(fate.name)
    silence = f"no answer within {timeout:g} s (raise --timeout if it is only slow)"
    opening = f"{cause.name} {cause.standing}" if cause else silence
    message = "; ".join([opening, *(f"{some_of(names)} {standing}" for standing, names in alike.items())])
    shown = ([cause] if cause else []) + [fate for fate in others if fate.name not in echoes]
    # Ranks that raise in one place differ at most in their numbers, which the message has.
    places = {
        str(_RAISED_IN.findall(fate.raised.traceback)) if fate.raised else fate.name: fate for fate in reversed(shown)
    }
    shown = [fate for fate in shown if any(fate is each for each in places.values())]
    outcome = Outcome.ERROR if cause else Outcome.TIMEOUT
    return JobFailedError(outcome, message, "\n".join(filter(None, map(_details, shown))))


def _echo(fate: Fate, cause: Fate) -> str | None:
    if fate.raised and cause.raised and fate.raised.summary == cause.raised.summary:
        return "raised the same"
    return "then lost the connection" if fate.lost_a_peer else None


def _details(fate: Fate) -> str:
    parts = []
    if fate.raised:
        parts.append(f"{fate.name}: {fate.raised.traceback[-6000:].rstrip()}")
    elif frames := fate.frames[:_SHOWN_FRAMES]:
        parts.append("\n  ".join([f"{fate.name}, innermost call first:", *(frame[0] for frame in frames)]))
    if fate.output.strip():
        parts.append(f"{fate.name} printed:\n{fate.output.rstrip()}")
    return "\n".join(parts)


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
