"""Runs on the ranks that a launcher such as torchrun gave.

Each launched process keeps one worker, and passes on what rank 0 asks of it. So a rank can crash or hang, and be
replaced, without the launcher ending the whole job.
"""

import contextlib
import os
import secrets
import socket
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from typing import Any

from shardparity.processes.launch import Launch
from shardparity.processes.local import PATROL_SECONDS, LocalProcess
from shardparity.processes.pool import Process, start_here
from shardparity.processes.postmortem import Fate
from shardparity.system.cleanup import temporary_folder
from shardparity.system.errors import UsageError

_KEY = "shardparity/first-rank"


class Cluster:
    """In rank 0, which alone runs the unsplit model and reports."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self._store, key = launch, launch.store(), secrets.token_bytes(32)
        self._others: dict[int, Connection[Any, Any]] = {}
        with Listener((_own_address(), 0), backlog=launch.size, authkey=key) as listener:
            host, port = listener.address
            self._store.set(_KEY, f"{host} {port} {key.hex()}")
            while len(self._others) < launch.size - 1:
                with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                    connection = listener.accept()
                    self._others[connection.recv()] = connection

    def start(self, name: str, rank: int, folder: Path, variables: dict[str, str]) -> Process:
        if rank == 0:
            return start_here(name, rank, folder, variables | self.launch.variables)
        return _DistantProcess(name, self._others[rank], variables)

    def close(self) -> None:
        for connection in self._others.values():
            with contextlib.suppress(OSError):
                connection.send(("end", None))
            connection.close()


def _own_address() -> str:
    """The one by which this machine reaches the launcher's store. Nothing is sent to learn it."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        address: str = probe.getsockname()[0]
    # A machine often knows its own name as loopback, where the others know it by a real address.
    spans_machines = os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    return "" if address.startswith("127.") and spans_machines else address


class _DistantProcess:
    """Another launched process's worker."""

    def __init__(self, name: str, connection: "Connection[Any, Any]", variables: dict[str, str]) -> None:
        self.name, self._connection, self.ends = name, connection, (connection,)
        self._ask("start", (name, variables))

    def send(self, request: bytes) -> None:
        self._tell("send", request)

    def patrol(self) -> None:
        """Its own launched process does that."""

    def receive(self, fate: Fate) -> Any:
        theirs, reply = self._await("reply")
        vars(fate).update(vars(theirs))
        return reply

    def examine(self, fate: Fate) -> None:
        vars(fate).update(vars(self._ask("examine", fate)))

    @property
    def memory(self) -> int:
        return int(self._ask("memory"))

    def is_alive(self) -> bool:
        return bool(self._ask("is_alive"))

    def kill(self) -> None:
        with contextlib.suppress(UsageError):
            self._ask("kill")

    def close(self) -> None:
        """The connection outlives the worker."""

    def _ask(self, what: str, argument: Any = None) -> Any:
        self._tell(what, argument)
        return self._await(what)

    def _tell(self, what: str, argument: Any) -> None:
        with contextlib.suppress(OSError):
            self._connection.send((what, argument))

    def _await(self, what: str) -> Any:
        """A reply that comes after its case was given up is passed over."""
        try:
            while (message := self._connection.recv())[0] != what:
                continue
        except (EOFError, OSError):
            raise UsageError(
                f"the launched process of {self.name} is gone; see the launcher's log, and start again"
            ) from None
        return message[1]


def serve_first_rank(launch: Launch) -> None:
    """In every other launched process, until rank 0 has finished."""
    host, port, key = launch.store().get(_KEY).decode().split(" ")
    address = (os.environ["MASTER_ADDR"] if host == "0.0.0.0" else host, int(port))
    with (
        Client(address, authkey=bytes.fromhex(key)) as first,
        temporary_folder() as folder,
    ):
        first.send(launch.rank)
        agent = _Agent(launch, folder)
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                agent.serve(first)
        finally:
            agent.kill(None)


class _Agent:
    def __init__(self, launch: Launch, folder: Path) -> None:
        self._launch, self._folder = launch, folder
        self._workers: list[LocalProcess] = []

    def serve(self, first: "Connection[Any, Any]") -> None:
        is_working = False
        while True:
            ready = wait([first, *self._workers[0].ends], PATROL_SECONDS) if is_working else wait([first])
            if not ready:
                self._workers[0].patrol()
                continue
            if first not in ready:
                fate, is_working = Fate(self._workers[0].name), False
                first.send(("reply", (fate, self._workers[0].receive(fate))))
                continue
            what, argument = first.recv()
            if what == "end":
                return
            is_working = what == "send"
            if is_working:
                self._workers[0].send(argument)
            else:
                first.send((what, getattr(self, what)(argument)))

    def start(self, argument: tuple[str, dict[str, str]]) -> None:
        name, variables = argument
        self._workers = [start_here(name, self._launch.rank, self._folder, variables | self._launch.variables)]

    def examine(self, fate: Fate) -> Fate:
        (self._folder / f"{self._launch.rank}.stacks").write_bytes(b"")
        self._workers[0].examine(fate)
        return fate

    def memory(self, _: None) -> int:
        return self._workers[0].memory

    def is_alive(self, _: None) -> bool:
        return self._workers[0].is_alive()

    def kill(self, _: None) -> None:
        while self._workers:
            self._workers[0].kill()
            self._workers.pop().close()
