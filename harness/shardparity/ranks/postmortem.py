"""Explains a job that did not finish: the first cause, and where the other ranks stood."""

import re
import signal
from dataclasses import dataclass

from shardparity.core.results import Outcome
from shardparity.ranks.worker import Raised

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+) in (?P<function>.+)')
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
    stack: str = ""
    output: str = ""

    @property
    def frames(self) -> list[re.Match[str]]:
        """The main thread's, innermost first. faulthandler prints that thread last."""
        return list(_FRAME.finditer(self.stack.strip().split("\n\n")[-1]))

    def __str__(self) -> str:
        if self.exit_code is not None:
            killed = self.exit_code < 0
            how = f"was killed by {_signal_name(-self.exit_code)}" if killed else f"exited with status {self.exit_code}"
            return f"{self.name} {how}"
        if self.raised:
            return f"{self.name} raised {self.raised.summary}"
        if self.finished:
            return f"{self.name} had finished"
        if not (frames := self.frames):
            return f"{self.name} did not answer"
        caller = next((frame for frame in frames if "/torch/" not in frame["file"]), frames[0])
        within = "" if caller is frames[0] else f"{frames[0]['function']}, called from "
        return (
            f"{self.name} stood in {within}{caller['function']} ({caller['file'].rpartition('/')[2]}:{caller['line']})"
        )


def last_words(output: str) -> str:
    """After a crash, what came before Python's own long dump, and the innermost calls of the thread that crashed."""
    before, crashed, dump = output.rpartition("Fatal Python error")
    if not crashed:
        return output[-_SHOWN_OUTPUT:]
    frames = dump.partition("Current thread")[2].split("\n\n")[0].splitlines()[1 : _SHOWN_FRAMES + 1]
    return "\n".join([before[-_SHOWN_OUTPUT:].rstrip(), crashed + dump.partition("\n")[0], *frames]).strip()


def explain(fates: list[Fate], timeout: float) -> JobFailedError:
    # A death makes its peers raise, and so goes before any exception.
    dead = [fate for fate in fates if fate.exit_code is not None]
    raised = sorted((fate for fate in fates if fate.raised), key=lambda fate: fate.raised.time if fate.raised else 0)
    cause = next(iter(dead + raised), None)
    if cause is None:
        outcome, opening = Outcome.TIMEOUT, f"no answer within {timeout:g} s"
    else:
        outcome, opening = Outcome.ERROR, str(cause)
    others = [fate for fate in fates if fate is not cause]
    alike = [fate for fate in others if cause and _same_error(fate, cause)]
    standing = [f"{fate.name} raised the same" if fate in alike else str(fate) for fate in others]
    shown = ([cause] if cause else []) + [fate for fate in others if fate not in alike]
    return JobFailedError(outcome, "; ".join([opening, *standing]), "\n".join(filter(None, map(_details, shown))))


def _same_error(one: Fate, other: Fate) -> bool:
    return one.raised is not None and other.raised is not None and one.raised.summary == other.raised.summary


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
