"""Writes a run's file from its first moment to its last, for every command and for pytest."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardparity.config.settings import Settings
from shardparity.results.result import Result
from shardparity.results.resume import Opening, open_run, replaced_file, replaced_files
from shardparity.results.run_file import Run
from shardparity.results.sources import combined
from shardparity.system import interrupts
from shardparity.system.errors import UsageError
from shardparity.system.file_locks import claiming
from shardparity.system.files import write_atomically


class Recording:
    """At once, the file stops saying that it is complete. So however the run ends, no old result passes for new.

    The results that it replaces are kept beside it until it is complete.
    """

    def __init__(self, settings: Settings) -> None:
        self.run = open_run(settings)
        self._kept = len(self.run.results)
        self._before: dict[Path, bytes | None] = {}
        self.run.complete = self.is_unused = False
        with contextlib.ExitStack() as claim, interrupts.deferred():
            claim.enter_context(claiming(self.run.path))
            if self.run.path.is_file():
                if not self.run.results:
                    self._set_aside()
                self._write(self.run.path, self.run.as_bytes())
            self._claim = claim.pop_all()

    @property
    def has_new_results(self) -> bool:
        return len(self.run.results) > self._kept

    def begin(self, opening: Opening) -> None:
        if self.run.results and not opening.kept:
            self._set_aside()
            self._write(self.run.path, Run(self.run.path).as_bytes())
        self.run = self.run if opening.kept else Run(self.run.path)
        self._kept = len(self.run.results)
        self.run.environment, self.run.digest, self.run.shard = opening.environment, opening.digest, opening.shard

    def add(self, result: Result, sources: Mapping[str, str] | None = None) -> None:
        if sources is not None:
            self.run.sources = combined(self.run.sources or {}, sources)
        self.run.add(result)

    def close(self) -> None:
        """Saves the run, as complete if it has been marked so."""
        with self._claim, interrupts.deferred():
            self.run.save(self.run.complete)
            if self.run.complete:
                for earlier in reversed(replaced_files(self.run.path)):
                    earlier.unlink()

    def undo(self) -> None:
        """For a call that ran nothing, and so changes nothing."""
        with self._claim, interrupts.deferred(), self.run.writing():
            for path, data in sorted(self._before.items()):
                if data is None:
                    path.unlink()
                else:
                    write_atomically(path, data)

    def release(self) -> None:
        """Leaves the file to another process of this run."""
        self._claim.close()

    def _set_aside(self) -> None:
        with self.run.writing():
            data = self._before.get(self.run.path) or self.run.path.read_bytes()
        if json.loads(data or "{}").get("results"):
            self._write(replaced_file(self.run.path, len(replaced_files(self.run.path)) + 1), data)

    def _write(self, path: Path, data: bytes) -> None:
        with self.run.writing():
            self._before.setdefault(path, path.read_bytes() if path.exists() else None)
            write_atomically(path, data)


@contextlib.contextmanager
def recorded(settings: Settings) -> Iterator[Recording]:
    recording = Recording(settings)
    try:
        interrupts.allow()
        yield recording
    except UsageError:
        recording.is_unused = not recording.has_new_results
        raise
    finally:
        recording.undo() if recording.is_unused else recording.close()
