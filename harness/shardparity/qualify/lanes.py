"""Processes that run parts side by side. Each has a reference process and ranks of its own."""

import contextlib
import subprocess
import sys
import time
import traceback
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from shardparity.qualify.parts import Found, Part
from shardparity.system import cleanup
from shardparity.system.errors import UsageError

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class Ended:
    error: str = ""


def run_side_by_side(
    parts: Sequence[Part], arguments: tuple[Any, ...], count: int, deadline: float
) -> Generator[tuple[Part, Found | Ended]]:
    """Until all have ended, or until `deadline` on the monotonic clock."""
    waiting, lanes = list(parts), list[_Lane]()
    try:
        while (waiting or lanes) and time.monotonic() < deadline:
            while waiting and len(lanes) < count:
                lanes.append(_Lane(waiting.pop(0), arguments))
            ready = wait([lane.connection for lane in lanes], min(deadline - time.monotonic(), 60))
            for lane in [lane for lane in lanes if lane.connection in ready]:
                yield lane.part, (news := lane.receive())
                if isinstance(news, Ended) and waiting and not news.error:
                    lane.begin(waiting.pop(0))
                elif isinstance(news, Ended):
                    lanes.remove(lane)
                    lane.close()
    finally:
        for lane in lanes:
            lane.close()


class _Lane:
    def __init__(self, part: Part, arguments: tuple[Any, ...]) -> None:
        self.connection, theirs = Pipe()
        # A child of multiprocessing would share this process's temporary folder, and remove it as it ends.
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
        # In a group of its own, so that Ctrl-C reaches the main process alone, which saves what has been found.
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0)
        theirs.close()
        cleanup.hold(self._process.pid)
        self.connection.send(arguments)
        self.begin(part)

    def begin(self, part: Part) -> None:
        self.part = part
        # A process that has died is found out when its answer is awaited.
        with contextlib.suppress(OSError):
            self.connection.send(part)

    def receive(self) -> Found | Ended:
        try:
            news: Found | Ended = self.connection.recv()
        except (EOFError, OSError):
            return Ended(f"its process ended with the status {self._process.wait()}")
        return news

    def close(self) -> None:
        """Its own janitor removes the ranks and folders that it leaves."""
        self._process.kill()
        self._process.wait()
        cleanup.release(self._process.pid)
        self.connection.close()


def serve(descriptor: int) -> None:
    connection: Connection = Connection(descriptor)
    arguments = connection.recv()
    while True:
        part, error = connection.recv(), ""
        try:
            for found in part.run(*arguments):
                connection.send(found)
        except UsageError as refusal:
            error = str(refusal)
        except Exception:
            error = traceback.format_exc()
        connection.send(Ended(error))
