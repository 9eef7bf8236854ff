"""The commands that run cases."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from shardparity.cli.app import app, console, taking
from shardparity.config.flags import COMMON_FLAGS, SELECTION_FLAGS
from shardparity.config.loading import load_settings
from shardparity.processes.cluster import Cluster, serve_first_rank
from shardparity.processes.launch import Launch
from shardparity.reporting.summary import Progress, print_summary
from shardparity.reporting.text import environment_line, escape_terminal
from shardparity.results.recording import Recording, recorded
from shardparity.results.run_file import Run
from shardparity.run.session import Session
from shardparity.system import interrupts
from shardparity.system.errors import UsageError


@app.command()
@taking(*COMMON_FLAGS)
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
    """Check one model. With no degree given, the plan is --pp 2.

    A checkpoint is loaded as the class that its config names, unless --class names another.
    """
    return execute(flags, model, class_name).exit_status


@app.command()
@taking(*SELECTION_FLAGS, *COMMON_FLAGS)
def run(**flags: Any) -> int:
    """Run the suites from any folder: the same cases as `pytest suites/`.

    Any degree, such as --pp 3, replaces the plans of the profile.
    """
    return execute(flags).exit_status


@contextlib.contextmanager
def launched() -> Iterator[Cluster | None]:
    """Under a launcher, only rank 0 goes on. The others serve it, and end well, so that it alone gives the status."""
    interrupts.allow()
    launch = Launch.from_environment()
    if launch and launch.rank:
        serve_first_rank(launch)
        raise typer.Exit
    with contextlib.closing(Cluster(launch)) if launch else contextlib.nullcontext() as cluster:
        yield cluster


def execute(flags: dict[str, Any], model: str | None = None, class_name: str | None = None) -> Run:
    launch = Launch.from_environment()
    with contextlib.ExitStack() as stack:
        try:
            if not (launch and launch.rank):
                recording = stack.enter_context(recorded(settings := load_settings(flags)))
        except UsageError:
            # The other ranks wait to be told that the run has ended.
            with launched():
                raise
        with launched() as cluster, Session(settings, cluster) as session:
            _run_cases(session, recording, model, class_name)
    return recording.run


def _run_cases(session: Session, recording: Recording, model: str | None, class_name: str | None) -> None:
    terminal, settings = console(), session.settings
    with terminal.status("starting"):
        selection = session.select(model, class_name)
    recording.begin(opening := session.opening(recording.run, selection))
    record, cases = recording.run, [case for case in selection.cases if case.id not in opening.kept]
    header = [environment_line(record.environment, settings.dtype, settings.seed), *selection.readings]
    header += [f"config: {settings.config_file.path}"] if settings.config_file else []
    if settings.resume:
        kept = f"resuming {record.path}: {len(opening.kept)} results are kept, and {len(cases)} are to come"
        print(escape_terminal(opening.remark or kept), flush=True)
    progress = Progress(terminal, len(selection.cases), header, len(opening.kept))
    session.look_ahead(cases)
    try:
        for case in cases:
            with progress.running(case, session.passes):
                recording.add(session.run(case), session.sources)
            progress.finished(record.results[-1])
    finally:
        left = len(selection.cases) - len(record.results)
        record.complete = not left
        if record.results:
            print_summary(terminal, record, session.expectations)
            if left:
                terminal.print(f"cut short, with {left} cases left; to run them, add --resume", style="bold red")
