"""The commands that ask about the models or the harness itself."""

import contextlib
from typing import Annotated, Any

import typer

from shardparity.cases.coverage import Filters
from shardparity.cli.app import app, console, taking
from shardparity.config.base import FLAGS
from shardparity.config.flags import Flag, common_flags
from shardparity.config.loading import load_settings
from shardparity.config.settings import Settings
from shardparity.reporting import listing
from shardparity.results.recording import recorded
from shardparity.run.session import Session
from shardparity.selftest.mutants.report import run_mutants
from shardparity.selftest.report import DEFAULT_TIMEOUT, run_selftest
from shardparity.system import interrupts
from shardparity.system.errors import UsageError

Faults = Annotated[list[str] | None, typer.Argument(metavar="[FAULT]...", help="These, and not all.")]
Models = Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="These, and not every type.")]


@app.command()
@taking(
    Flag("mutants", "N", "Draw this many faults at random instead."),
    Flag("timeout", "SECONDS", f"For each case. The default is {DEFAULT_TIMEOUT}."),
    Flag("out", "FILE.json", "Write a run file."),
    *common_flags("dtype", "device", "seed"),
)
def selftest(mutants: str | None, out: str | None, faults: Faults = None, **flags: Any) -> int:
    """Plant known faults on real ranks, and show which the harness catches and which allclose does.

    The exit status is 0 if every fault is caught and at least nine in ten are traced to the right place. With
    --mutants, it is 0 if at least 99% are caught.
    """
    if faults and mutants is not None:
        raise UsageError("FAULT names planted faults, and --mutants draws others; give one of them")
    with contextlib.nullcontext() if out is None else recorded(Settings(out=out)) as recording:
        interrupts.allow()
        if mutants is None:
            return run_selftest(console(), faults or (), flags, recording)
        return run_mutants(console(), mutants, flags, recording)


@app.command("list")
@taking(
    Flag("core", "", "The core families alone."),
    Flag("all", "", "Every model type, which is the default."),
    Flag("task", "TASK", "Types that have a class for it."),
    Flag("match", "TEXT", "Types with this in a name."),
    Flag("only", "WHAT", "covered, uncovered, recipe, or an axis such as ep."),
    Flag("json", "", "Print JSON."),
    Flag("policies", "", "The tensor-parallel policies instead."),
    Flag("imports", "A,B", "Modules that register policies."),
    Flag("config", "FILE", "A config with recipes."),
)
def list_models(imports: str | None, config: str | None, models: Models = None, **flags: Any) -> int:
    """List model types, with their classes and splits, or why they are not covered.

    Each is built and called, which takes several minutes for all of them. With MODEL or --core, it also says what the
    built-in tensor parallelism leaves whole, and which degrees divide the model.

    --json prints an array of objects with the keys `model_type`, `covered`, `reason`, `recipe`, `splits`, `declined`,
    `notes` and `classes`.
    """
    core, everything, policies, as_json = (bool(flags.pop(name)) for name in ("core", "all", "policies", "json"))
    if bool(models) + core + everything + policies > 1:
        raise UsageError("MODEL, --core, --all and --policies each choose what to list; give one of them")
    wanted = Filters.parse({name: value for name, value in flags.items() if value}, FLAGS)
    with Session(load_settings({"imports": imports, "config": config})) as session:
        if policies:
            listing.print_policies(session.policies(), as_json)
        else:
            families = filter(wanted.takes, session.families(models or (), core_only=core))
            found = (session.coverage(family, with_tensor=bool(models) or core) for family in families)
            listing.print_coverage(filter(wanted.shows, found), as_json)
    return 0
