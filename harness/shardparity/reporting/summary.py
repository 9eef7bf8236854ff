"""What a run shows on the terminal: a line for each result, and the table at its end."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from threading import Event, Thread

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardparity.cases.case import Case
from shardparity.cases.progress import Passes
from shardparity.reporting import text, unreached
from shardparity.reporting.text import escape_terminal, explanation, headline, model_label, outcome_label, say
from shardparity.results.expectations import Expectations, is_shipped
from shardparity.results.result import Outcome, Result
from shardparity.results.run_file import Run
from shardparity.system.errors import some_of

# Past this many classes the table has one row a family, to stay readable at a glance.
MAX_CLASS_ROWS = 30
MAX_NOTES = 10
SECONDS_A_LINE = 30


def colour(result: Result) -> str:
    return "bold red" if not result.expected else "green" if result.outcome is Outcome.PASS else "yellow"


def print_summary(console: Console, run: Run, expectations: Expectations, explain_failures: bool = True) -> None:
    results = run.results
    console.print()
    console.print(_table(results))
    if any(result.ratio is not None for result in results):
        console.print("A figure is the worst ratio of error to noise (or to the allclose tolerance).", style="dim")
    if any(result.ratio and result.source in ("hub", "folder") and result.dtype == "float32" for result in results):
        console.print("For real weights it is an upper bound, so any figure below 10 is a clear pass.", style="dim")
    _print_remarks(console, results)
    for line in unreached.describe(result.unreached for result in results):
        say(console, line)
    shown: dict[str, Result] = {}
    for result in (result for result in results if explain_failures and not result.expected):
        # Where several ranks raise, any of them may be the first.
        traceback = re.sub(r"\brank \d+", "rank", result.details)
        if (first := shown.setdefault(traceback, result)) is not result and traceback:
            result = result.model_copy(update={"details": f"the traceback is that of {headline(first)}"})
        say(console, f"\n{outcome_label(result)}: {headline(result)}", colour(result))
        say(console, "  " + explanation(result).replace("\n", "\n  "))
    print_ending(console, run, expectations)


def print_ending(console: Console, run: Run, expectations: Expectations) -> None:
    results = run.results
    if warning := _unmatched_warning(expectations, run):
        say(console, f"\n{warning}", "yellow")
    passed = any(result.outcome is Outcome.PASS for result in results)
    unproven = "" if passed or not all(result.expected for result in results) else ": nothing was proven"
    style = "bold green" if run.exit_status == 0 else "bold red"
    say(console, f"\n{text.tally(results)}{unproven}", style)
    say(console, f"run file: {run.path}")


def _table(results: Sequence[Result]) -> Table:
    by_family = len({model_label(result) for result in results}) > MAX_CLASS_ROWS
    rows: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        label = result.model_type if by_family and not result.location else model_label(result)
        rows[label, text.plan_label(result)].append(result)
    checks = list(dict.fromkeys(result.check for result in results))

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("family" if by_family else "model", "plan"):
        table.add_column(heading, overflow="fold")
    for heading in (*checks, "weights per rank"):
        table.add_column(heading, no_wrap=True)
    for (label, plan), row in rows.items():
        cells = (_cell([result for result in row if result.check == check]) for check in checks)
        table.add_row(Text(escape_terminal(label)), Text(escape_terminal(plan)), *cells, _largest_share(row))
    return table


def _cell(results: Sequence[Result]) -> Text:
    counts = Counter((outcome_label(result), colour(result)) for result in results)
    words = [Text(f"{count} {label}" if len(results) > 1 else label, style) for (label, style), count in counts.items()]
    ratios = [result.ratio for result in results if result.ratio is not None]
    figure = "" if not ratios else f" {max(ratios):.1f}" if max(ratios) < 1000 else f" {max(ratios):.0e}"
    return Text(", ").join(words) + Text(figure, "dim")


def _largest_share(results: Sequence[Result]) -> str:
    held = [result.evidence for result in results if result.evidence and result.evidence.whole_bytes]
    return f"at most {max(max(each.rank_bytes) / each.whole_bytes for each in held):.0%}" if held else ""


def _print_remarks(console: Console, results: Sequence[Result]) -> None:
    """Skips and notes, each once however many cases share it."""
    remarks: dict[str, dict[str, None]] = defaultdict(dict)
    for result in (result for result in results if result.expected):
        lines = [f"{result.outcome}: {result.message}"] if result.outcome.is_skip else []
        lines += [f"known: {result.expectation}"] if result.expectation else []
        lines += [f"note: {note}" for note in result.notes]
        lines += [f"note: blind values, which zeros would pass for: {some_of(result.blind)}"] if result.blind else []
        for line in lines:
            remarks[line][result.model] = None
    ordered = sorted(remarks.items(), key=lambda remark: remark[0].startswith("note"))
    for line, models in ordered[:MAX_NOTES]:
        others = f" and {len(models) - 1} more" if len(models) > 1 else ""
        say(console, f"{line} [{next(iter(models))}{others}]")
    if len(remarks) > MAX_NOTES:
        console.print(f"{len(remarks) - MAX_NOTES} more notes are in the run file.")


class Progress:
    """One line for each result, and on a terminal a spinner for the case in hand."""

    def __init__(self, console: Console, total: int, header: list[str], done: int = 0) -> None:
        self._console, self._total, self._header, self._done = console, total, header, done

    @contextlib.contextmanager
    def running(self, case: Case, passes: Callable[[], Passes]) -> Iterator[None]:
        name, began, has_ended = escape_terminal(f"{case.spec}, {case.plan}, {case.check}"), time.monotonic(), Event()

        def follow() -> None:
            """A log gets a line now and then, in place of the spinner."""
            is_live = self._console.is_terminal
            while not has_ended.wait(1 if is_live else SECONDS_A_LINE):
                if words := passes().words(time.monotonic() - began):
                    status.update(Text(f"{name}: {words}")) if is_live else say(self._console, f"{name}: {words}")

        with self._console.status(Text(name)) as status, contextlib.ExitStack() as ending:
            ending.callback(has_ended.set)
            if case.spec.is_checkpoint:
                Thread(target=follow, daemon=True).start()
            yield

    def finished(self, result: Result) -> None:
        # Held back until now, so that a call which the first case refuses prints its one line and no more.
        for line in self._header:
            say(self._console, line)
        self._header, self._done = [], self._done + 1
        counter = f"[{self._done:{len(str(self._total))}}/{self._total}] "
        outcome = (f"{outcome_label(result):<8}", colour(result))
        seconds = (f" ({result.seconds:.1f} s)", "dim")
        self._console.print(
            Text.assemble(counter, outcome, " ", escape_terminal(headline(result)), seconds), soft_wrap=True
        )


def _unmatched_warning(expectations: Expectations, run: Run) -> str | None:
    entries = expectations.unmatched(run.results, run.environment)
    # Nobody runs all that a shipped file lists, and its users cannot edit it.
    if not entries or is_shipped(expectations.name):
        return None
    count = "1 entry matches" if len(entries) == 1 else f"{len(entries)} entries match"
    return escape_terminal(
        f"warning: in {expectations.name}, {count} nothing in this run: {some_of([each.case[0] for each in entries])}"
    )
