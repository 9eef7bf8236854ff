"""Puts Ctrl-C and its like off, for the moments in which they would lose something."""

import contextlib
import signal
from collections.abc import Iterator

_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def allow() -> None:
    """One that was deferred arrives now."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A process that is started meanwhile inherits this."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
