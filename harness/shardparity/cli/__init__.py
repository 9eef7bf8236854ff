"""The `shardparity` command."""

import io
import signal
import sys

import typer

from shardparity.cli import asking, doctor, qualify, running, runs  # noqa: F401  They add their commands.
from shardparity.cli.app import app
from shardparity.core.errors import UsageError
from shardparity.reporting.text import harmless


def main() -> None:
    # Ends like Ctrl-C, so that the ranks are stopped and finished results are saved.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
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
