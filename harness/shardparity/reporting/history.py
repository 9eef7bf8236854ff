"""Run files in a folder or at an fsspec URL, one subfolder for each series of runs."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from shardparity.results.run_file import Run
from shardparity.system.errors import UsageError, one_line
from shardparity.system.files import write_atomically
from shardparity.system.retries import attempts

Answer = TypeVar("Answer")
RETRIES = 3
FIRST_PAUSE_SECONDS = 1.0
# The name ends in a digest of the contents, by which a file is known to be one that was written here.
_OWN_NAME = re.compile(r"run-\d{8}T\d{6}Z-[0-9a-f]{12}\.json")


class HistoryError(Exception):
    """The store did not answer, or refused."""


@dataclass
class Stored:
    runs: list[Run] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)
    """Why any others could not be read."""
    lacks_the_last: bool = False
    """One of those is the run that tonight's is to be compared with."""


class History:
    def __init__(self, url: str) -> None:
        # A URL may hold a login or a signature.
        self._secrets = [part for parts in re.findall(r"://(.*@)|(\?.+)", url) for part in parts if part]
        self.name = self._without_secrets(url)
        try:
            self._files, self._root = import_module("fsspec").url_to_fs(url, use_listings_cache=False)
        except Exception as error:
            raise UsageError(
                self._without_secrets(f"cannot open the history {url}: {one_line(error, 160)}; correct it")
            ) from None

    def latest(self, count: int, series: str) -> Stored:
        """The last runs of each series."""
        stored = Stored()
        for folder in self._list(self._root):
            paths = self._own_files(folder)[-count:]
            for path in paths:
                try:
                    stored.runs.append(Run.parse(self._read(path), Path(path)))
                except UsageError as error:
                    stored.complaints.append(str(error))
                    stored.lacks_the_last |= path == paths[-1] and folder == self._folder(series)
        return stored

    def add(self, run: Run) -> str:
        """It counts as stored once it has been read back whole."""
        data = run.as_bytes()
        path = self._path(run)

        def upload() -> None:
            if self._files.protocol == ("file", "local"):
                write_atomically(Path(path), data)
            else:
                self._files.pipe_file(path, data)
            if self._files.cat_file(path) != data:
                raise OSError("what was stored is not what was sent")

        self._patiently("write to", upload)
        return self.name.rstrip("/") + path.removeprefix(self._root)

    def prune(self, added: Run, keep: int) -> int:
        """Of that run's series. It stays, and so does a file that someone has changed or put there."""
        own = self._path(added)
        older = [path for path in self._own_files(self._folder(added.series))[:-keep] if path != own]
        ours = [path for path in older if path.endswith(f"-{_digest(self._read(path))}.json")]
        for path in ours:
            self._patiently("prune", partial(self._files.rm_file, path))
        return len(ours)

    def _path(self, run: Run) -> str:
        name = f"run-{run.started.astimezone(UTC):%Y%m%dT%H%M%SZ}-{_digest(run.as_bytes())}.json"
        return f"{self._folder(run.series)}/{name}"

    def _folder(self, series: str) -> str:
        readable = re.sub("[^a-z0-9]+", "-", series.lower()).strip("-")[:60]
        return f"{self._root}/{readable}-{_digest(series.encode())[:6]}"

    def _own_files(self, folder: str) -> list[str]:
        return sorted(path for path in self._list(folder) if _OWN_NAME.fullmatch(path.rpartition("/")[2]))

    def _list(self, folder: str) -> list[str]:
        def paths() -> Any:
            try:
                return [path for path in self._files.ls(folder, detail=False) if path != folder]
            except (FileNotFoundError, NotADirectoryError):
                return []

        return list(self._patiently("read", paths))

    def _read(self, path: str) -> bytes:
        return bytes(self._patiently("read", lambda: self._files.cat_file(path)))

    def _patiently(self, verb: str, action: Callable[[], Answer]) -> Answer:
        for _ in attempts(RETRIES, FIRST_PAUSE_SECONDS):
            try:
                return action()
            except Exception as error:
                cause = one_line(error, 160)
        raise HistoryError(self._without_secrets(f"cannot {verb} the history {self.name}: {cause}"))

    def _without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "")
        return text


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
