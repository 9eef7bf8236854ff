"""The `shardparity` command."""

import inspect
import io
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from shardparity.core.config import load_settings
from shardparity.core.coverage import Filters
from shardparity.core.errors import UsageError
from shardparity.core.expecting import update_expectations
from shardparity.core.flags import COMMON_FLAGS, SELECTION_FLAGS, Flag
from shardparity.core.run import Run
from shardparity.core.section import FLAGS
from shardparity.core.settings import Settings
from shardparity.reporting import listing
from shardparity.reporting.progress import Progress
from shardparity.reporting.summary import print_summary
from shardparity.reporting.text import environment_line, harmless
from shardparity.selftest.report import DEFAULT_TIMEOUT, run_selftest
from shardparity.session import Session

Command = Callable[..., int]
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _taking(*flags: Flag) -> Callable[[Command], Command]:
    """Shows typer the shared flags as parameters, in place of the command's `**flags`."""

    def parameter(flag: Flag) -> inspect.Parameter:
        option = typer.Option(f"--{flag.spelled}", metavar=flag.metavar or None, help=flag.help, show_default=False)
        kind: Any = list[str] if flag.repeatable else str if flag.metavar else bool
        annotation = Annotated[kind | None, option]
        return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def extend(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *map(parameter, flags)])
        return command

    return extend


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Proves that a parallelized model is still the same model."""
    if show_version:
        print(version("shardparity"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(2)


@app.command()
@_taking(*COMMON_FLAGS)
def check(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A model type, class name, hub id, folder or module:function."),
    ],
    class_name: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="The class to load a checkpoint as.")
    ] = None,
    **flags: Any,
) -> int:
    """Check one model. With no degree given, the plan is --pp 2."""
    return _execute(load_settings(flags), model, class_name)


@app.command()
@_taking(*SELECTION_FLAGS, *COMMON_FLAGS)
def run(**flags: Any) -> int:
    """Run the suites from any folder: the same cases as `pytest suites/`."""
    return _execute(load_settings(flags), None, None)


@app.command()
@_taking(*(flag for flag in COMMON_FLAGS if flag.name in ("dtype", "device", "seed")))
def selftest(
    faults: Annotated[list[str] | None, typer.Argument(metavar="[FAULT]...", help="These, and not all.")] = None,
    timeout: Annotated[
        str | None,
        typer.Option("--timeout", metavar="SECONDS", help=f"For each case. The default is {DEFAULT_TIMEOUT}."),
    ] = None,
    out: Annotated[str | None, typer.Option("--out", metavar="FILE.json", help="Write a run file.")] = None,
    **flags: Any,
) -> int:
    """Plant known faults on real ranks, and show which the harness catches and which allclose does."""
    return run_selftest(_console(), faults or (), flags | {"timeout": timeout, "out": out})


@app.command()
def expect(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run files.")],
    file: Annotated[
        str | None, typer.Option("--expectations", metavar="FILE", help="The default is the config's.")
    ] = None,
    reason: Annotated[str | None, typer.Option("--reason", metavar="TEXT", help="For the new entries.")] = None,
    config: Annotated[str | None, typer.Option("--config", metavar="FILE")] = None,
) -> int:
    """Update a file of known failures from runs: add what failed, and take out what now passes."""
    name = load_settings({"expectations": file, "config": config}).expectations
    if name is None:
        raise UsageError("no file of expectations is named; give --expectations FILE.toml")
    print(harmless("\n".join(update_expectations(name, [Run.read(path) for path in runs], reason))))
    return 0


@app.command("list")
def list_models(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="These, and not every type.")] = None,
    core: Annotated[bool, typer.Option("--core", help="The core families alone.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Every model type, which is the default.")] = False,
    task: Annotated[str, typer.Option("--task", metavar="TASK", help="Types that have a class for it.")] = "",
    match: Annotated[str, typer.Option("--match", metavar="TEXT", help="Types with this in a name.")] = "",
    only: Annotated[
        str, typer.Option("--only", metavar="WHAT", help="covered, uncovered, recipe, or an axis such as ep.")
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    policies: Annotated[bool, typer.Option("--policies", help="The tensor-parallel policies instead.")] = False,
    imports: Annotated[
        str | None, typer.Option("--imports", metavar="A,B", help="Modules that register policies.")
    ] = None,
    config: Annotated[str | None, typer.Option("--config", metavar="FILE", help="A config with recipes.")] = None,
) -> int:
    """List model types, with their classes and splits, or why they are not covered. Each is built and called."""
    if bool(models) + core + everything + policies > 1:
        raise UsageError("MODEL, --core, --all and --policies each choose what to list; give one of them")
    wanted = Filters.parse({"task": task or None, "match": match, "only": only or None}, FLAGS)
    with Session(load_settings({"imports": imports, "config": config})) as session:
        if policies:
            listing.print_policies(session.policies(), as_json)
        else:
            families = filter(wanted.takes, session.families(models or (), core_only=core))
            found = (session.coverage(family, with_tensor=bool(models) or core) for family in families)
            listing.print_coverage(filter(wanted.shows, found), as_json)
    return 0


def _console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 160)


def _execute(settings: Settings, model: str | None, class_name: str | None) -> int:
    console = _console()
    record = Run.start(settings.out)
    with Session(settings) as session:
        with console.status("starting"):
            record.environment = session.environment
            selection = session.select(model, class_name)
        header = [environment_line(record.environment, settings.dtype, settings.seed), *selection.readings]
        header += [f"config: {settings.config_file}"] if settings.config_file else []
        progress = Progress(console, len(selection.cases), header)
        try:
            for case in selection.cases:
                with progress.running(case):
                    record.add(session.run(case))
                progress.finished(record.results[-1])
        finally:
            if record.results:
                try:
                    record.save(complete=len(record.results) == len(selection.cases))
                finally:
                    print_summary(console, record, session.expectations)
    return record.exit_status


def main() -> None:
    # Ends like Ctrl-C, so that the ranks are stopped and finished results are saved.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(prog_name="shardparity", standalone_mode=False)
    except UsageError as error:
        status = _refuse(str(error))
    except (KeyboardInterrupt, typer.Abort):
        status = 1
    except Exception as error:
        # typer has moved its parser's errors between packages, but they all have this method.
        if not hasattr(error, "format_message"):
            raise
        status = _refuse(f"{error.format_message().rstrip('.')}; see --help")
    sys.exit(status if status in (0, 2) else 1)


def _refuse(message: str) -> int:
    print(harmless(f"shardparity: error: {' '.join(message.split())}"), file=sys.stderr)
    return 2
