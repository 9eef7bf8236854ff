"""The `shardparity` command."""

import signal
import sys

from shardparity.system import interrupts


def main() -> None:
    # Ends like Ctrl-C, so that the ranks are stopped and finished results are saved.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        # Until the command knows its run file, an interruption would leave an earlier run's there.
        with interrupts.deferred():
            from shardparity.cli.dispatch import dispatch

            status = dispatch()
    except KeyboardInterrupt:
        status = 1
    sys.exit(status)
