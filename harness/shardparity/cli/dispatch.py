"""Runs the command that the arguments name, and turns its end into an exit status."""

import io
import sys

import typer

from shardparity.cli import audit, check, doctor, info, qualify, run_files  # noqa: F401  They add their commands.
from shardparity.cli.app import app
from shardparity.reporting.text import escape_terminal
from shardparity.system.errors import UsageError


def dispatch() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(prog_name="shardparity", standalone_mode=False)
    except UsageError as error:
        return _refuse(str(error))
    except typer.Abort:
        return 1
    except Exception as error:
        # typer has moved its parser's errors between packages, but they all have this method.
        if not hasattr(error, "format_message"):
            raise
        return _refuse(f"{error.format_message().rstrip('.')}; see --help")
    return int(status) if status in (0, 2) else 1


def _refuse(message: str) -> int:
    print(escape_terminal(f"shardparity: error: {' '.join(message.split())}"), file=sys.stderr)
    return 2
