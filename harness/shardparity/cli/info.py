"""The commands that ask about the models or the harness itself."""

import contextlib
from typing import Annotated, Any

import typer

from shardparity.cases.coverage import Filters
from shardparity.cli.app import app, console, taking
from shardparity.config.base import FLAGS
from shardparity.config.flags import COMMON_FLAGS
from shardparity.config.loading import load_settings
from shardparity.config.settings import Settings
from shardparity.reporting import listing
from shardparity.results.recording import recorded
from shardparity.run.session import Session
from shardparity.selftest.mutants.report import run_mutants
from shardparity.selftest.report import DEFAULT_TIMEOUT, run_selftest
from shardparity.system import interrupts
from shardparity.system.errors import UsageError


@app.command()
@taking(*(flag for flag in COMMON_FLAGS if flag.name in ("dtype", "device", "seed")))
def selftest(
    faults: Annotated[list[str] | None, typer.Argument(metavar="[FAULT]...", help="These, and not all.")] = None,
    mutants: Annotated[
        str | None, typer.Option("--mutants", metavar="N", help="Draw this many faults at random instead.")
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option("--timeout", metavar="SECONDS", help=f"For each case. The default is {DEFAULT_TIMEOUT}."),
    ] = None,
    out: Annotated[str | None, typer.Option("--out", metavar="FILE.json", help="Write a run file.")] = None,
    **flags: Any,
) -> int:
    """Plant known faults on real ranks, and show which the harness catches and which allclose does."""
    if faults and mutants is not None:
        raise UsageError("FAULT names planted faults, and --mutants draws others; give one of them")
    flags |= {"timeout": timeout}
    with contextlib.nullcontext() if out is None else recorded(Settings(out=out)) as recording:
        interrupts.allow()
        if mutants is None:
            return run_selftest(console(), faults or (), flags, recording)
        return run_mutants(console(), mutants, flags, recording)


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
