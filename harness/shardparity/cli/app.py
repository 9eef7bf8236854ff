"""What the commands share."""

import inspect
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from rich.console import Console

from shardparity.config.flags import Flag
from shardparity.system import interrupts

Command = Callable[..., int]
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def taking(*flags: Flag) -> Callable[[Command], Command]:
    """Shows typer the flags as parameters. Each goes to the command's parameter of that name, or to its `**flags`."""

    def parameter(flag: Flag) -> inspect.Parameter:
        option = typer.Option(f"--{flag.spelled}", metavar=flag.metavar or None, help=flag.help, show_default=False)
        kind: Any = list[str] if flag.repeatable else str if flag.metavar else bool
        annotation = Annotated[kind | None, option]
        return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def extend(command: Any) -> Any:
        names, every = {flag.name for flag in flags}, inspect.signature(command).parameters.values()
        own = [each for each in every if each.kind is not each.VAR_KEYWORD and each.name not in names]
        command.__signature__ = inspect.Signature([*own, *map(parameter, flags)])
        return command

    return extend


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Proves that a parallelized model is still the same model.

    The exit status is 0 if something passed and nothing was unexpected. It is 1 for a failure that is not listed as
    known, a listed failure that passes, a run with nothing but skips, a skip under --strict, or an interrupted run. It
    is 2 for a wrong call or file, and one line then names the cause and the way out.
    """
    # These allow it themselves, once they have taken over their run file.
    if context.invoked_subcommand not in ("audit", "check", "run", "nightly", "qualify", "selftest"):
        interrupts.allow()
    if show_version:
        print(version("shardparity"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(2)


def console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 160)
