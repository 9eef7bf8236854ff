"""Gathers what the parts find into one run file."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from shardparity.config.settings import DTYPES
from shardparity.qualify.lanes import Ended, run_side_by_side
from shardparity.qualify.parts import Found, Part, Skipped
from shardparity.reporting.text import headline, say
from shardparity.results.qualification import FaultRecord, Qualification, margins_of
from shardparity.results.result import Result
from shardparity.results.run_file import Run


def collect(
    console: Console, run: Run, parts: Sequence[Part], flags: dict[str, Any], lanes: int, deadline: float
) -> None:
    """Runs the parts that `run` lacks. However this ends, what was found is saved."""
    record = run.qualification = run.qualification or Qualification()
    record.broken, record.skipped = {}, {}
    left, began = [part for part in parts if part.name not in record.done], time.monotonic() - record.seconds
    arguments = flags, frozenset(result.id for result in run.results)

    def save() -> None:
        record.margins = margins_of(run.results, record.faults, DTYPES)
        record.seconds = round(time.monotonic() - began, 1)
        run.save(complete=not parts_left(record, parts))

    try:
        with contextlib.closing(run_side_by_side(left, arguments, lanes, deadline)) as all_news:
            for part, news in all_news:
                line = _take(run, record, part.name, news)
                if line:
                    say(console, line)
                if isinstance(news, Ended):
                    save()
    finally:
        save()


def parts_left(record: Qualification, parts: Sequence[Part]) -> list[str]:
    return [part.name for part in parts if part.name not in {*record.done, *record.skipped, *record.broken}]


def _take(run: Run, record: Qualification, part: str, news: Found | Ended) -> str:
    """Returns a line to show."""
    match news:
        case Result():
            run.add(news)
            return f"{news.outcome:<8} {headline(news)}, {news.dtype}"
        case FaultRecord():
            others = [fault for fault in record.faults if (fault.name, fault.dtype) != (news.name, news.dtype)]
            record.faults = [*others, news]
            return f"{news.verdict:<8} {part}"
        case Skipped(why):
            record.skipped[part] = why
            return f"skipped  {part}"
        case Ended(error) if error:
            record.broken[part] = error
            return f"broken   {part}"
    record.done += [] if part in record.skipped else [part]
    return ""
