"""Reading files as people save them, and writing so that no half-written file is left."""

import contextlib
import errno
import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from shardparity.system.errors import UsageError

MAX_NESTING = 32
# tomllib takes minutes over a key of very many parts.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        is_too_large = path.stat().st_size > limit
        with path.open("rb") as file:
            data = b"" if is_too_large else file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    if is_too_large or len(data) > limit:
        raise UsageError(f"{path} is larger than {limit // 2**20} MiB; give a smaller file")
    return data


def encoding_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def decode_text(data: bytes, source: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}: line {line} is not valid UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{source} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def require_no_pointer(first_line: str, source: str) -> None:
    if first_line.startswith("version https://git-lfs."):
        raise UsageError(f"{source} is a Git LFS pointer, and not the file itself; run git lfs pull")


def read_toml_text(path: Path, limit: int) -> str:
    """The text of a file that is known to parse."""
    text = decode_text(read_bytes(path, limit), str(path))
    if _ENDLESS_KEY.search(text):
        raise too_deep(path)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}; {remedy(text)}") from None
    require_shallow(document, path)
    return text


def require_shallow(document: Any, source: object) -> None:
    level = [document]
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise too_deep(source)


def too_deep(source: object) -> UsageError:
    return UsageError(f"{source} is nested more than {MAX_NESTING} levels deep; flatten it")


def remedy(text: str) -> str:
    """A non-breaking space comes with text pasted from a page, and cannot be seen."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    line = before.count("\n") + 1
    return f"replace the non-breaking space on line {line} with a plain one" if found else "correct that line"


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Through a link, which stays one.
    path = path.resolve()
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")


@contextlib.contextmanager
def writing(what: object, advice: str, verb: str = "write") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        why = f"the disk is full; free some space, or {advice}" if is_full else f"{error.strerror}; {advice}"
        raise UsageError(f"cannot {verb} {what}: {why}") from None


def fixture_path(name: str) -> Path:
    """A file of fixtures/: inside the package in a wheel, beside harness/ in a checkout."""
    package = Path(str(resources.files("shardparity")))
    bundled = package / "_bundled" / "fixtures"
    return (bundled if bundled.is_dir() else package.parents[1] / "fixtures") / name


def read_fixture(name: str) -> dict[str, Any]:
    return tomllib.loads(fixture_path(name).read_text(encoding="utf-8"))
