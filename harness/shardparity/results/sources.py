"""The code and data that results rest on, by name and digest, so that a resumed run can tell what has changed."""

import contextlib
import hashlib
import os
import stat
import sys
import zlib
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import BinaryIO

from shardparity.results import revisions, variables

OWN_PACKAGE = Path(__file__).parents[1]
UNKNOWN = ""
# What code has looked for counts too, since it may be there the next time.
ENTRY, LISTING, IMPORT = "the entry ", "the list of ", "the module "
_MOST_HASHED_BYTES, _END_BYTES = 2**24, 2**20


class Sources:
    """A file is named as the import path finds it. So another checkout on that path counts as a change."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        # As it is before pytest's fixtures change it.
        self._environment = dict(os.environ)
        self._added: set[tuple[str, str | None]] = set()
        self._waiting: set[tuple[str, str | None]] = set()

    def add(self, sources: Mapping[str, str | None]) -> None:
        """Files are given by absolute path. A digest that is None is taken when it is first needed."""
        self._waiting |= sources.items() - self._added
        self._added |= self._waiting

    @property
    def digests(self) -> dict[str, str]:
        for source, digest in self._waiting:
            name = _name_of(Path(source)) if Path(source).is_absolute() else source
            found = self._present_digest(source) if digest is None else digest
            self._digests = combined(self._digests, {name: found})
        self._waiting.clear()
        return self._digests

    def changed_since(self, earlier: Mapping[str, str]) -> list[str]:
        changed = {name for name, was in earlier.items() if not was or was != self._present_digest(name, ask=True)}
        # An import may now lead elsewhere, while the file that it led to is as it was.
        return sorted(changed | {name for name in self.digests if name.endswith(".py") and name not in earlier})

    def _present_digest(self, name: str, ask: bool = False) -> str:
        if name.startswith(variables.PREFIX):
            if variables.is_a_secret(name, self._environment):
                return UNKNOWN
            return _digest(ascii(variables.values_of(name, self._environment)).encode())
        if name.startswith(revisions.PREFIX):
            return _digest(ascii(revisions.commits_of(name, ask)).encode())
        return look(name) if name.startswith((ENTRY, LISTING, IMPORT)) else digest_of(_find(name))


def combined(one: Mapping[str, str], other: Mapping[str, str]) -> dict[str, str]:
    """A file that had two contents has no digest."""
    return {**one, **{name: digest if one.get(name, digest) == digest else UNKNOWN for name, digest in other.items()}}


def digest_of(path: Path) -> str:
    """Of a file, or of the modules in a package. A large file is known by its size and time."""
    try:
        if path.is_dir():
            content = "".join(sorted(_modules_in(str(path)))).encode(errors="replace")
        elif (status := path.stat()).st_size > _MOST_HASHED_BYTES:
            content = f"{status.st_size} {status.st_mtime_ns}".encode()
        else:
            content = path.read_bytes()
    except OSError:
        return UNKNOWN
    return _digest(content)


def look(name: str) -> str:
    """The digest of an ENTRY, a LISTING or an IMPORT."""
    found: object = None
    with contextlib.suppress(OSError):
        if name.startswith(IMPORT):
            found = bool(PathFinder.find_spec(name.removeprefix(IMPORT), list(map(str, _import_path()))))
        elif name.startswith(LISTING):
            found = sorted({each.name for each in Path(name.removeprefix(LISTING)).iterdir()} - {"__pycache__"})
        else:
            path = Path(name.removeprefix(ENTRY))
            found = str(path.readlink()) if path.is_symlink() else stat.S_IFMT(path.stat().st_mode)
    return _digest(ascii(found).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _modules_in(folder: str, package: str = "") -> Iterator[str]:
    """Every run reads thousands, so pathlib and SHA-256 are too slow."""
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
            yield from _modules_in(entry.path, f"{package}{entry.name}/")
        elif entry.name.endswith((".py", ".so", ".toml")):
            size = entry.stat().st_size
            with open(entry, "rb") as file:  # noqa: PTH123
                content = file.read() if size <= _MOST_HASHED_BYTES else _ends_of(file)
            yield f"{package}{entry.name} {size} {zlib.crc32(content)}\n"


def _ends_of(file: BinaryIO) -> bytes:
    """Those of a large library hold its build id and its symbols."""
    start = file.read(_END_BYTES)
    file.seek(-_END_BYTES, os.SEEK_END)
    return start + file.read()


def _import_path() -> list[Path]:
    return [Path.cwd(), *(Path(folder).absolute() for folder in sys.path)]


def _find(name: str) -> Path:
    """A package's name ends in a slash, since a script may be called the same."""
    is_it = Path.is_dir if name.endswith("/") else Path.is_file
    return next((folder / name for folder in _import_path() if is_it(folder / name)), Path(name))


def _name_of(path: Path) -> str:
    end = "/" * path.is_dir()
    names = (f"{path.relative_to(folder)}{end}" for folder in _import_path() if path.is_relative_to(folder))
    return min((name for name in names if _find(name) == path), key=len, default=f"{path}{end}")
