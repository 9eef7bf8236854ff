"""The code and data that results rest on, by name and digest, so that a resumed run can tell what has changed."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path

OWN_PACKAGE = Path(__file__).parents[1]
_UNKNOWN = ""
_MOST_HASHED_BYTES = 2**24


class Sources:
    """A file is named as the import path finds it. So another checkout on that path counts as a change."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._added: set[tuple[str, str | None]] = set()

    def add(self, files: Mapping[str, str | None]) -> None:
        """By absolute path. A digest that is None is taken now."""
        for file, digest in files.items() - self._added:
            self._added.add((file, digest))
            self.digests = combined(self.digests, {_name_of(Path(file)): digest or digest_of(Path(file))})

    def changed_since(self, earlier: Mapping[str, str]) -> list[str]:
        changed = {name for name, digest in earlier.items() if digest == _UNKNOWN or digest != digest_of(_find(name))}
        # An import may now lead elsewhere, while the file that it led to is as it was.
        return sorted(changed | {name for name in self.digests if name.endswith(".py") and name not in earlier})


def combined(one: Mapping[str, str], other: Mapping[str, str]) -> dict[str, str]:
    """A file that had two contents has no digest."""
    return {**one, **{name: digest if one.get(name, digest) == digest else _UNKNOWN for name, digest in other.items()}}


def digest_of(path: Path) -> str:
    """Of a file, or of the modules in a package. A large file is known by its size and time."""
    try:
        if path.is_dir():
            modules = sorted(each for each in path.rglob("*") if each.suffix in (".py", ".so", ".toml"))
            content = "".join(f"{each.relative_to(path)} {digest_of(each)}\n" for each in modules).encode()
        elif (status := path.stat()).st_size > _MOST_HASHED_BYTES:
            content = f"{status.st_size} {status.st_mtime_ns}".encode()
        else:
            content = path.read_bytes()
    except OSError:
        return _UNKNOWN
    return hashlib.sha256(content).hexdigest()[:16]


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
