"""A worker's log of the code that it runs and the files that it reads. It is a file, so that it outlives a crash."""

import contextlib
import json
import os
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from shardparity.core.importing import is_installed
from shardparity.core.sources import OWN_PACKAGE, digest_of

SUFFIX = ".sources"
_PACKAGE = re.compile(r".*-packages/([^/]+)")
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")


@cache
def loaded_before() -> dict[str, str | None]:
    """What every worker starts with and no version names, such as a checkout of transformers."""
    files = (vars(each).get("__file__") for each in list(sys.modules.values()) if isinstance(each, ModuleType))
    own = (file for file in files if isinstance(file, str) and not is_installed(file) and Path(file).is_file())
    return {file: digest_of(Path(file)) for file in own if not file.startswith(f"{OWN_PACKAGE}/")}


def start(log: Path) -> None:
    from huggingface_hub import constants

    output, seen, preloaded = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), set[str](), set(sys.modules)
    caches = (
        constants.HF_HOME,
        constants.HF_HUB_CACHE,
        os.environ.get("TORCHINDUCTOR_CACHE_DIR", log.parent),
        OWN_PACKAGE,
    )
    passed_over = (*_OF_THE_SYSTEM, *(f"{folder}/" for folder in caches), str(log.parents[1] / "shardparity-"))

    def write(files: dict[str, str | None]) -> None:
        os.write(output, f"{json.dumps(files)}\n".encode())

    def note(name: str, is_code: bool) -> None:
        file = name if name.startswith("<") else os.path.abspath(name)  # noqa: PTH100  It takes out `..`.
        if package := _PACKAGE.match(file):
            if is_code and package[1].removesuffix(".py") not in preloaded and package[0] not in seen:
                seen.add(package[0])
                write({package[0]: None})
        elif not (file in seen or is_installed(file) or file.startswith(passed_over)):
            # Hidden folders hold caches and secrets.
            is_data = not file.endswith(".pyc") and "/." not in file.removeprefix(str(Path.cwd()))
            if (is_code or is_data) and Path(file).is_file():
                seen.add(file)
                write({file: digest_of(Path(file))})

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("exec", "open", "import"):
            return
        # An error here would be raised in the code under test.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            if event == "exec":
                note(arguments[0].co_filename, is_code=True)
            elif event == "import" and arguments[1]:
                note(arguments[1], is_code=True)
            elif event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                note(os.fsdecode(arguments[0]), is_code=False)

    write(loaded_before())
    sys.addaudithook(watch)


def read(log: Path) -> dict[str, str | None]:
    """By path, a file's digest as it was read. An installed package has None."""
    files: dict[str, str | None] = {}
    # A line may be half written.
    with contextlib.suppress(OSError, ValueError):
        for line in log.read_bytes().splitlines():
            files |= json.loads(line)
    return files
