"""An audit on the terminal: what ran, the stages by step, and what to do."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardparity.reporting.summary import colour, print_ending
from shardparity.reporting.text import escape_terminal, outcome_label, say
from shardparity.results.expectations import Expectations
from shardparity.results.result import Outcome, Result, StepVerdict
from shardparity.results.run_file import Run

_MOST_COLUMNS = 8


def print_audit(console: Console, run: Run, expectations: Expectations) -> None:
    results = run.results
    for name, fact in results[0].ran.items():
        say(console, f"{name}: {fact}")
    if any(result.steps for result in results):
        console.print()
        console.print(_table(results))
        console.print("A figure is the worst ratio of error to noise.", style="dim")
    for line in remarks(results):
        say(console, line)
    if text := failures(results):
        say(console, f"\n{text}", "red")
    print_ending(console, run, expectations)


def remarks(results: Sequence[Result]) -> list[str]:
    skips = _by_message([result for result in results if result.expected and result.outcome.is_skip])
    lines = [f"skipped {', '.join(each.check for each in alike)}: {message}" for message, alike in skips.items()]
    lines += [f"known, in {result.check}: {result.expectation}" for result in results if result.expectation]
    return lines + [f"note: {note}" for note in dict.fromkeys(note for result in results for note in result.notes)]


def failures(results: Sequence[Result]) -> str:
    """In the order of the stages, so the first is the cause, and the others may follow from it."""
    lines = []
    for message, alike in _by_message([result for result in results if not result.expected]).items():
        stages = "" if len(alike) == len(results) else f" in {', '.join(each.check for each in alike)}"
        lines += [f"{outcome_label(alike[0])}{stages}: {message}", *filter(None, [alike[0].details])]
    return escape_terminal("\n".join([*lines, f"repeat with: {results[0].command}"])) if lines else ""


def _by_message(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {result.message: [each for each in results if each.message == result.message] for result in results}


def _table(results: Sequence[Result]) -> Table:
    numbers = sorted({step.step for result in results for step in result.steps} - {0})
    numbers = numbers if len(numbers) <= _MOST_COLUMNS else []
    table = Table(
        "stage", "outcome", *(f"step {n}" for n in numbers), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
    )
    for result in results:
        label = "skipped" if result.outcome.is_skip else outcome_label(result)
        cells = (_cell([step for step in result.steps if step.step == number]) for number in numbers)
        table.add_row(result.check, Text(label, colour(result)), *cells)
    return table


def _cell(steps: list[StepVerdict]) -> str:
    """Several optimizers each have a step of this number."""
    if not steps:
        return ""
    worst = max(steps, key=lambda step: (step.outcome is Outcome.MISMATCH, step.outcome.is_skip, step.ratio or 0))
    ratio = "" if worst.ratio is None else f" {worst.ratio:.1f}" if worst.ratio < 1000 else f" {worst.ratio:.0e}"
    return "-" if worst.outcome.is_skip else f"{worst.outcome}{ratio}"
