"""The commands that work on run files."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from shardparity.cli.app import app, taking
from shardparity.cli.check import execute
from shardparity.config.flags import COMMON_FLAGS, SELECTION_FLAGS, Flag
from shardparity.config.loading import load_settings
from shardparity.reporting.changes import changes_between
from shardparity.reporting.comparison import terminal_text, verdict_line
from shardparity.reporting.history import History, HistoryError, Stored
from shardparity.reporting.report import require_a_place, require_whole, write_report
from shardparity.reporting.series import MOST_NIGHTS, is_misdated, latest_changes
from shardparity.reporting.text import escape_terminal, tally
from shardparity.results.merging import merge
from shardparity.results.run_file import Run
from shardparity.results.update_expectations import update_expectations
from shardparity.system import interrupts
from shardparity.system.errors import UsageError

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run files.")]


@app.command()
@taking(
    Flag("expectations", "FILE", "The default is the config's."),
    Flag("reason", "TEXT", "For the new entries."),
    Flag("config", "FILE", "A config that names the file of expectations."),
)
def expect(runs: Runs, reason: str | None, **flags: Any) -> int:
    """Update a file of known failures from runs: add what failed, and take out what now passes.

    The file is made if there is none. Each new kind of failure gets an entry, whose reason is the result's message
    unless you give one. It gets a `hardware` where another of the runs passes the case.

    A case that no longer fails as listed is taken out of its entry, or gets an `except` where a wider pattern names it.
    A value that is now right is taken out too, if the runs have all of the entry's cases. Cases that the runs lack are
    left alone. Comments stay, except on a line that is removed. Two commands on one file take turns.
    """
    name = load_settings(flags).expectations
    if name is None:
        raise UsageError("no file of expectations is named; give --expectations FILE.toml")
    print(escape_terminal("\n".join(update_expectations(name, [Run.read(path) for path in runs], reason))))
    return 0


@app.command("merge")
def merge_shards(
    runs: Runs, out: Annotated[str, typer.Option("--out", metavar="FILE", help="The joined run file.")]
) -> int:
    """Join the run files of all shards. The exit status is that of the whole run.

    A shard that is missing, doubled, cut short, or from another configuration or environment is refused.
    """
    path = Run.start(out).path
    if any(path.resolve() == each.resolve() for each in runs):
        raise UsageError(f"{out} is one of the shards; choose another --out")
    whole = merge([Run.read(each) for each in runs], path)
    whole.save(complete=True)
    print(escape_terminal(f"{tally(whole.results)}\nrun file: {path}"))
    return whole.exit_status


@app.command()
def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The earlier run file.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later one.")],
) -> int:
    """List what changed between two run files. The exit status is 1 on a regression.

    Results are matched by id. A regression is a new failure, a case that vanished or is now skipped, or one that is
    creeping up, is slower or takes more memory. A pass that became a known failure counts as a new failure. Cases that
    are still failing, fixed or added are listed too, as are changes in the environment.

    Missing results count as a regression too: a run with no verdict, a failure that passes only because its call is now
    skipped, and a failure that has no earlier result because that run was cut short.

    A pass is creeping up if its main output's error or noise has tripled. So it is if a ratio above 1 has tripled, or
    has risen 1.7 times under a limit of 3.

    Time and memory are those of the check on the ranks. They are compared on the same hardware, if eight or more cases
    pass in both runs. A case is listed if the factor by which it grew is five deviations above the median factor. It
    must also be 1.5 times the median and a second more, or for memory 1.25 times and 64 MiB. The whole run is listed if
    the median factor is that high. Compare runs of the same cases, since on the CPU they share the cores.
    """
    before, after = Run.read(old), Run.read(new)
    changes = changes_between(before, after)
    print(terminal_text(before, after, changes))
    return int(any(change.kind.is_regression for change in changes))


@app.command()
def report(runs: Runs, out: Annotated[Path, typer.Option("--out", metavar="FILE.html", help="Or FILE.md.")]) -> int:
    """Write a report of these runs: what changed, a grid of models, and trends.

    The HTML is one file that opens offline, with the trend of the last 30 runs. Markdown has the changes alone.

    After a run that was cut short, the next one is compared with each case's last known result. A machine is marked
    when it has not run for twice its usual interval, and for two days at least.

    Over those 30 runs, a ratio is also held against the case's first pass, and error and noise against its first pass
    in the same environment. After such a rise it is "still high". A failure that has vanished or is skipped stays as
    "last seen failing". Neither counts as a regression again. The audits of each script are compared among themselves.
    """
    write_report([Run.read(each) for each in runs], out)
    print(escape_terminal(f"report: {out}"))
    return 0


@app.command()
@taking(*SELECTION_FLAGS, *COMMON_FLAGS)
def nightly(
    url: Annotated[
        str, typer.Option("--history", metavar="URL", help="A folder, or an fsspec URL such as s3://b/runs.")
    ],
    reports: Annotated[
        list[Path] | None,
        typer.Option("--report", metavar="FILE", help="HTML or Markdown. The default is reports/report.html."),
    ] = None,
    keep: Annotated[
        int | None,
        typer.Option("--keep", metavar="N", min=1, help="Runs to keep of this hardware. The default is all."),
    ] = None,
    done: Annotated[
        Path | None, typer.Option("--from", metavar="RUN", help="Take this run file, and run nothing.")
    ] = None,
    **flags: Any,
) -> int:
    """Run, compare with the last run on this hardware, write a report, and add the run to the history.

    The history has a subfolder for each --hardware label. Each transfer is tried four times, and an upload is read
    back. If it still fails, the run file and the report stay, and nothing is pruned. --from then does the rest, as it
    does for a merged run. It refuses a run that was cut short, and of the options of run it takes only --hardware.

    A stored run's name ends in a digest of its contents, and --keep never removes a file that does not match its name.

    The exit status is 1 for a failure, a regression, or a history or report that cannot be read or written.
    """
    reports, history = reports or [Path("reports/report.html")], History(url)
    for path in reports:
        require_a_place(path)
    if flags["shard"]:
        raise UsageError("a history takes whole runs; run the shards, merge them, and give that file with --from")
    if flags["failed_in"]:
        raise UsageError("a history takes whole runs; drop --failed-in")
    run = _finished_run(done, flags) if done else execute(flags)
    stored, failures = Stored(), []
    try:
        stored = history.latest(MOST_NIGHTS, run.series)
        print(escape_terminal(f"stored: {history.add(run)}"))
        if keep and (pruned := history.prune(run, keep)):
            print(f"pruned: {pruned} older")
    except HistoryError as error:
        failures.append(f"{error}; the run is in {run.path}, so try again with --from")
    others = [each for each in stored.runs if not each.is_same(run)]
    misdated = [each.path for each in others if is_misdated(each) and each.started > run.started]
    others = [each for each in others if each.path not in misdated]
    stored.complaints += [f"{path} is dated in the future" for path in misdated]
    has_regressed = _compare(others, run)
    print(*(escape_terminal(f"passed over: {each}\n") for each in stored.complaints), sep="", end="")
    failures += [
        "the last run on this hardware cannot be read, so tonight's was not compared with it"
    ] * stored.lacks_the_last
    for path in reports:
        try:
            write_report([*others, run], path)
            print(escape_terminal(f"report: {path}"))
        except UsageError as error:
            failures.append(str(error))
    for failure in failures:
        print(escape_terminal(f"shardparity: error: {failure}"), file=sys.stderr)
    return int(has_regressed or bool(failures)) or run.exit_status


def _finished_run(path: Path, flags: dict[str, Any]) -> Run:
    interrupts.allow()
    for name in (name for name, value in flags.items() if value and name != "hardware"):
        raise UsageError(f"--from runs nothing, so --{name.replace('_', '-')} would have no effect; drop it")
    run = Run.read(path)
    require_whole(run)
    if not run.complete:
        raise UsageError(f"{path} was cut short, and later nights would be compared with it; run it again")
    run.environment |= {"hardware": flags["hardware"].strip()} if flags["hardware"] else {}
    return run


def _compare(others: list[Run], run: Run) -> bool:
    earlier = [each for each in others if each.series == run.series and each.started <= run.started]
    changes = latest_changes([*earlier, run])
    first = escape_terminal(f"the first run on {run.series}; {verdict_line(changes)}")
    print(terminal_text(earlier[-1], run, changes) if earlier else first)
    return any(change.kind.is_regression for change in changes)
