"""What a run shows while it works."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from shardparity.cases.case import Case
from shardparity.reporting.summary import colour
from shardparity.reporting.text import escape_terminal, headline, outcome_label
from shardparity.results.result import Result


class Progress:
    """One line for each result, and on a terminal a spinner for the case in hand."""

    def __init__(self, console: Console, total: int, header: list[str], done: int = 0) -> None:
        self._console, self._total, self._header, self._done = console, total, header, done

    @contextlib.contextmanager
    def running(self, case: Case) -> Iterator[None]:
        with self._console.status(Text(escape_terminal(f"{case.spec}, {case.plan}, {case.check}"))):
            yield

    def finished(self, result: Result) -> None:
        # Held back until now, so that a call which the first case refuses prints its one line and no more.
        for line in self._header:
            self._console.print(Text(escape_terminal(line)), soft_wrap=True)
        self._header, self._done = [], self._done + 1
        counter = f"[{self._done:{len(str(self._total))}}/{self._total}] "
        outcome = (f"{outcome_label(result):<8}", colour(result))
        seconds = (f" ({result.seconds:.1f} s)", "dim")
        self._console.print(
            Text.assemble(counter, outcome, " ", escape_terminal(headline(result)), seconds), soft_wrap=True
        )
