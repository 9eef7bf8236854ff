"""A worker's log of the code that it runs and of what that reads. It is a file, so that it outlives a crash."""

import contextlib
import json
import os
import re
import sys
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from shardparity.core import revisions, variables
from shardparity.core.importing import is_installed
from shardparity.core.sources import OWN_PACKAGE, UNKNOWN, digest_of

SUFFIX = ".sources"
# It counts as installed, as every name in angle brackets does.
_PRELOADED = "<preloaded>"
_PACKAGE = re.compile(r".*-packages/[^/]+")
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_STARTING_A_PROGRAM = ("subprocess.Popen", "os.system", "os.posix_spawn")
_EVENTS = {"exec", "open", "import", "ctypes.dlopen", *_STARTING_A_PROGRAM}


@cache
def loaded_before() -> dict[str, str | None]:
    """What every worker starts with: installed packages as a whole, and the modules of a checkout."""
    files = (vars(each).get("__file__") for each in list(sys.modules.values()) if isinstance(each, ModuleType))
    found: dict[str, str | None] = {}
    for file in (file for file in files if isinstance(file, str) and not file.startswith(f"{OWN_PACKAGE}/")):
        if package := _PACKAGE.match(file):
            found[package[0]] = None
        elif not is_installed(file) and Path(file).is_file():
            found[str(Path(file).absolute())] = digest_of(Path(file))
    return found


def start(path: Path) -> None:
    import safetensors.torch

    log, environment, safe_open = _Log(path), type(os.environ), safetensors.safe_open

    def read_variable(self: Any, name: str) -> Any:
        log.note_variable(name)
        return environment.__getitem__(self, name)

    def open_weights(filename: Any, *arguments: Any, **options: Any) -> Any:
        log.watch("open", (filename, "r", os.O_RDONLY))
        return safe_open(filename, *arguments, **options)

    sys.addaudithook(log.watch)
    # Python has no audit event for either.
    os.environ.__class__ = type(environment.__name__, (environment,), {"__getitem__": read_variable})
    vars(safetensors)["safe_open"] = vars(safetensors.torch)["safe_open"] = open_weights


class _Log:
    def __init__(self, path: Path) -> None:
        from huggingface_hub import constants

        self._output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self._seen: set[str] = set()
        self._preloaded = set(sys.modules) - {"__main__"}
        caches = (constants.HF_HOME, os.environ.get("TORCHINDUCTOR_CACHE_DIR", path.parent), OWN_PACKAGE)
        workers_folders = str(path.parents[1] / "shardparity-")
        self._passed_over = (*_OF_THE_SYSTEM, *(f"{folder}/" for folder in caches), workers_folders)
        self._write(loaded_before())

    def watch(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        # An error here would be raised in the code under test.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            if event == "exec":
                self._note_file(arguments[0].co_filename, is_code=True)
            elif event == "import" and arguments[1]:
                self._note_file(arguments[1], is_code=True)
            elif event == "ctypes.dlopen":
                self._note_file(os.fsdecode(arguments[0]), is_code=True)
            elif event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._note_file(os.fsdecode(arguments[0]), is_code=False)
            elif event in _STARTING_A_PROGRAM and not is_installed(caller := self._caller()):
                self._note(f"the program that {Path(caller).name} starts", UNKNOWN)

    def note_variable(self, name: str) -> None:
        source = f"{variables.PREFIX}{name}"
        if source not in self._seen and self._caller() != _PRELOADED and variables.may_decide(str(name)):
            self._note(source)

    def _note_file(self, name: str, is_code: bool) -> None:
        file = name if name.startswith("<") else os.path.abspath(name)  # noqa: PTH100  It takes out `..`.
        if package := _PACKAGE.match(file):
            if is_code:
                self._note(package[0])
        elif repository := revisions.source_of(file):
            self._note(repository)
        elif file in self._seen or is_installed(file) or file.startswith(self._passed_over):
            return
        elif (is_code or self._is_data(file)) and Path(file).is_file():
            # Taking its digest opens it.
            self._seen.add(file)
            self._write({file: digest_of(Path(file))})

    def _is_data(self, file: str) -> bool:
        """In hidden folders outside the project, libraries keep their caches and secrets."""
        in_the_project = Path(file).is_relative_to(Path.cwd()) and not Path.home().is_relative_to(Path.cwd())
        return not file.endswith(".pyc") and ("/." not in file or in_the_project or not is_installed(self._caller()))

    def _caller(self) -> str:
        """The file of the innermost call outside the standard library."""
        frame: FrameType | None = sys._getframe()
        while frame:
            module = str(frame.f_globals.get("__name__"))
            if module != __name__ and (top := module.partition(".")[0]) not in sys.stdlib_module_names:
                return _PRELOADED if top in self._preloaded else frame.f_code.co_filename
            frame = frame.f_back
        return _PRELOADED

    def _note(self, source: str, digest: str | None = None) -> None:
        if source not in self._seen:
            self._write({source: digest})

    def _write(self, sources: dict[str, str | None]) -> None:
        self._seen |= sources.keys()
        os.write(self._output, f"{json.dumps(sources)}\n".encode())


def read(log: Path) -> dict[str, str | None]:
    """Each source, and a file's digest as it was read."""
    files: dict[str, str | None] = {}
    # A line may be half written.
    with contextlib.suppress(OSError, ValueError):
        for line in log.read_bytes().splitlines():
            files |= json.loads(line)
    return files
