"""The processes of a user's training command, which launchers scatter over sessions of their own."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from shardparity.audit.exchange import Exchange
from shardparity.system.cleanup import hold, release
from shardparity.system.errors import UsageError

_SHOWN_CHARACTERS = 3000
_SHOWN_FRAMES = 8
_EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)?((?:\w+\.)*\w*(?:Error|Exception|Interrupt)\b.*)$", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last)"


class Script:
    def __init__(self, command: Sequence[str], exchange: Exchange, log: str, path: Path | None, cwd: str | None = None):
        """`path` goes in front of PYTHONPATH, and marks the processes that descend from this one."""
        self._exchange, self._log, self._mark = exchange, exchange.root / log, str(path) if path else None
        self._known: set[psutil.Process] = set()
        paths = os.pathsep.join(filter(None, [self._mark, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        with self._log.open("wb") as output:
            try:
                self._process = subprocess.Popen(
                    command,
                    0,
                    None,
                    subprocess.DEVNULL,
                    output,
                    output,
                    cwd=cwd,
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                advice = "put a program after --, such as python train.py or torchrun train.py"
                raise UsageError(f"cannot run {command[0]}: {error.strerror}; {advice}") from None
        hold(self._process.pid)

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def processes(self) -> list[psutil.Process]:
        """Those that were ever seen to descend from it, and are alive."""
        with contextlib.suppress(psutil.Error):
            if self.status is None:
                own = psutil.Process(self._process.pid)
                self._known |= {own, *own.children(recursive=True)}
        self._known = set(filter(_is_alive, self._known))
        return sorted(self._known, key=lambda process: process.pid)

    def unrecorded(self) -> set[int]:
        """The processes that have loaded torch, and not the recorder."""
        found = set()
        for process in self.processes():
            with contextlib.suppress(OSError):
                is_silent = not (self._exchange.processes / str(process.pid)).exists()
                if is_silent and b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes():
                    found.add(process.pid)
        return found

    def stacks(self) -> str:
        files = {process: self._exchange.stacks / str(process.pid) for process in self.processes()}
        for process in (process for process, file in files.items() if file.exists()):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGURG)
        time.sleep(0.5)
        dumps = {
            each.pid: file.read_text(errors="replace").splitlines() for each, file in files.items() if file.exists()
        }
        frames = {pid: [line for line in lines[1:] if "shardparity_audit" not in line] for pid, lines in dumps.items()}
        shown = {
            pid: own[:_SHOWN_FRAMES]
            for pid, own in frames.items()
            if own and "torch/distributed/run.py" not in "".join(own)
        }
        return "\n".join(line for pid, own in shown.items() for line in (f"process {pid} is at:", *own))

    def cause(self) -> str:
        _, found = self._read_log()
        return found[1].strip()[:300] if found else ""

    def output(self) -> str:
        output, found = self._read_log()
        return output[: found.end() if found else None][-_SHOWN_CHARACTERS:].strip()

    def kill(self) -> None:
        """With SIGKILL, since many scripts answer SIGTERM by saving a checkpoint."""
        while processes := {*self.processes(), *self._marked()}:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.wait()
            time.sleep(0.02)
        self._process.wait()
        release(self._process.pid)

    def _read_log(self) -> tuple[str, re.Match[str] | None]:
        """With its first exception, since a launcher adds its own after it."""
        output = self._log.read_text(errors="replace")
        return output, _EXCEPTION.search(output, output.find(_TRACEBACK)) if _TRACEBACK in output else None

    def _marked(self) -> list[psutil.Process]:
        """A process that left its parent between two looks still has the path that it was given."""
        found = []
        for process in psutil.process_iter() if self._mark else ():
            with contextlib.suppress(psutil.Error, OSError):
                if self._mark in process.environ().get("PYTHONPATH", "").split(os.pathsep) and _is_alive(process):
                    found.append(process)
        return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
