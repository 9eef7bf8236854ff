"""What a qualification prints at its end, and its verdict."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardparity.config.settings import DTYPES
from shardparity.reporting.text import escape_terminal, explanation, headline, say, tally
from shardparity.results.qualification import Extreme, FaultRecord, Margin, Qualification
from shardparity.results.run_file import Run
from shardparity.selftest.report import are_enough_named
from shardparity.system.errors import some_of


def conclude(console: Console, run: Run, left: Sequence[str]) -> int:
    """Returns the exit status."""
    record = run.qualification or Qualification()
    failures = {f"{r.outcome}: {headline(r)}, {r.dtype}": explanation(r) for r in run.results if not r.expected}
    failures |= {f"{f.verdict}: fault {f.name} in {f.dtype}": f.message for f in record.faults if not f.is_sound}
    failures |= {f"broken: {part}": why for part, why in record.broken.items()}
    for what, why in failures.items():
        say(console, f"\n{what}", "bold red")
        say(console, "  " + why.replace("\n", "\n  "))
    console.print()
    console.print(_table(record.margins))
    legend = "A limit belongs between the two ratios. A device ratio compares the unsplit model with the CPU's.\n"
    say(console, legend, "dim")

    is_sound = not failures and not left and run.exit_status == 0
    for dtype in DTYPES:
        faults = [fault for fault in record.faults if fault.dtype == dtype]
        named = [fault.is_named_rightly for fault in faults if fault.is_named_rightly is not None]
        is_sound &= are_enough_named(named)
        say(
            console,
            f"{dtype}: {tally([result for result in run.results if result.dtype == dtype])}; {_counts(faults, named)}",
        )
    for part, why in record.skipped.items():
        say(console, f"skipped: {part}: {why}", "yellow")
    if left:
        parts = f"{len(left)} parts left ({some_of(list(left))})"
        say(console, f"cut short, with {parts}; to run them, add --resume", "bold red")
    verdict = "qualified" if is_sound else "not qualified"
    verdict += f", without {' and '.join(record.skipped)}" if is_sound and record.skipped else ""
    say(console, f"{verdict}, after {record.seconds / 60:.1f} minutes", "bold green" if is_sound else "bold red")
    say(console, f"run file: {run.path}")
    return 0 if is_sound else 1


def _counts(faults: Sequence[FaultRecord], named: Sequence[bool]) -> str:
    verdicts = [fault.verdict for fault in faults]
    excused = f" ({count} lie below this dtype's noise)" if (count := verdicts.count("excused")) else ""
    return f"{verdicts.count('caught')} of {len(faults)} faults caught{excused}, {sum(named)} of {len(named)} named"


def _table(margins: Sequence[Margin]) -> Table:
    table = Table("dtype", "figure", "worst right", "limit", "smallest fault", box=box.SIMPLE_HEAD, show_edge=False)
    for each in margins:
        limit = f"{each.limit:g}" if each.limit else ""
        table.add_row(each.dtype, each.figure, _cell(each.worst_right), limit, _cell(each.smallest_fault))
    return table


def _cell(extreme: Extreme | None) -> Text:
    if extreme is None:
        return Text("not measured")
    return Text.assemble(f"{extreme.ratio:.3g} ", (escape_terminal(extreme.of), "dim"))
