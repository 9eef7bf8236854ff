"""Watches which code a worker runs, and which files and variables that reads."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, wraps
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import constants

from shardparity.processes import source_log
from shardparity.results import revisions, variables
from shardparity.results.sources import ENTRY, IMPORT, LISTING, OWN_PACKAGE, UNKNOWN, digest_of, look
from shardparity.system.importing import INSTALLED_PACKAGE, is_installed

# It counts as installed, as every name in angle brackets does.
_PRELOADED = "<preloaded>"
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_STARTING_A_PROGRAM = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
_LISTING = ("os.listdir", "os.scandir")
_FOR_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_EVENTS = {"exec", "open", "import", "ctypes.dlopen", *_STARTING_A_PROGRAM, *_LISTING}


@cache
def loaded_before() -> dict[str, str | None]:
    """What every worker starts with: installed packages as a whole, and the modules of a checkout."""
    files = (vars(each).get("__file__") for each in list(sys.modules.values()) if isinstance(each, ModuleType))
    found: dict[str, str | None] = {}
    for file in (file for file in files if isinstance(file, str) and not file.startswith(f"{OWN_PACKAGE}/")):
        if package := INSTALLED_PACKAGE.match(file):
            found[package[0]] = None
        elif not is_installed(file) and Path(file).is_file():
            found[str(Path(file).absolute())] = digest_of(Path(file))
    return found


def start(path: Path) -> "Watcher":
    log, environment = Watcher(path), type(os.environ)
    # It runs for each `id()` too, and Python calls a function three times as quickly as a bound method.
    sys.addaudithook(lambda event, arguments: log.watch(event, arguments) if event in _EVENTS else None)
    sys.meta_path.append(log)
    # Python has no audit event for the rest.
    reads = {
        "__getitem__": _noting_variables(environment.__getitem__, log),
        "__iter__": _noting(environment.__iter__, lambda _: log.note_all_variables()),
    }
    os.environ.__class__ = type(environment.__name__, (environment,), reads)
    safe_open = _noting(safetensors.safe_open, lambda file, *_: log.watch("open", (file, "r", os.O_RDONLY)))
    vars(safetensors)["safe_open"] = vars(safetensors.torch)["safe_open"] = safe_open
    for function in (os.stat, os.lstat, os.access, os.readlink):
        vars(os)[function.__name__] = noting = _noting(function, lambda file, *_: log.note_look(ENTRY, file))
        for supporting in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            supporting.update([noting] * (function in supporting))
    return log


def _noting(function: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    @wraps(function, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        # torch.compile would trace into the log.
        if not torch.compiler.is_dynamo_compiling() and arguments and "dir_fd" not in options:
            note(*arguments)
        return function(*arguments, **options)

    return call


def _noting_variables(get: Callable[[Any, str], str], log: "Watcher") -> Callable[[Any, str], str]:
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def note_while_tracing(name: str) -> None:
        log.note_variable(name, is_traced=True)

    def read(environment: Any, name: str) -> str:
        (note_while_tracing if torch.compiler.is_dynamo_compiling() else log.note_variable)(name)
        return get(environment, name)

    return read


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings_in(each)


class Watcher:
    def __init__(self, path: Path) -> None:
        self._log, self._started = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), time.time()
        self._named: set[str] = set()
        self._seen = set(loaded_before())
        self._preloaded = set(sys.modules) - {"__main__"}
        caches = (constants.HF_HOME, os.environ.get("TORCHINDUCTOR_CACHE_DIR", path.parent), OWN_PACKAGE)
        workers_folders = str(path.parents[1] / "shardparity-")
        self._passed_over = (*_OF_THE_SYSTEM, *(f"{folder}/" for folder in caches), workers_folders)
        source_log.append(self._log, loaded_before())

    def watch(self, event: str, arguments: tuple[Any, ...]) -> None:
        # An error here would be raised in the code under test.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            if event == "exec":
                self._note_file(arguments[0].co_filename, is_code=True)
                self._note_names(arguments[0])
            elif event == "import" and arguments[1]:
                self._note_file(arguments[1], is_code=True)
            elif event == "ctypes.dlopen":
                self._note_file(os.fsdecode(arguments[0]), is_code=True)
            elif event == "open" and not arguments[2] & _FOR_WRITING:
                self._note_file(os.fsdecode(arguments[0]), is_code=False)
            elif event in _LISTING:
                self.note_look(LISTING, arguments[0] or ".")
            elif event in _STARTING_A_PROGRAM and not is_installed(caller := self._caller()):
                self._note(f"the program that {Path(caller).name} starts", lambda _: UNKNOWN)

    def note_variable(self, name: str, is_traced: bool = False) -> None:
        source = f"{variables.PREFIX}{name}"
        if source in self._seen or variables.is_of_the_launch(str(name)):
            return
        if is_traced or self._caller() != _PRELOADED:
            self._note(source)

    def note_all_variables(self) -> None:
        if not is_installed(self._caller()):
            self._note(f"{variables.PREFIX}*")

    def note_look(self, kind: str, file: Any) -> None:
        """Of the user's own code. The import system's looks are those of `find_spec`."""
        # Each `torch.manual_seed` formats its stack, and so looks at every file in it.
        if isinstance(file, int) or (isinstance(file, str) and file.endswith(".py") and self._is_not_the_users(file)):
            return
        with contextlib.suppress(OSError, ValueError, TypeError):
            path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
            if is_installed(path) or f"{path}/".startswith(self._passed_over):
                return
            if kind == ENTRY and path not in self._seen and not path.endswith(".py") and self._is_data(path):
                self._named.add(path)
            if not is_installed(self._caller(stops_at="importlib")):
                self._note(kind + (os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path), look)

    def _is_not_the_users(self, file: str) -> bool:
        return ".." not in file and (is_installed(file) or file.startswith(self._passed_over))

    def note_named_files(self) -> None:
        """What C code opens cannot be watched. So a file counts if the user's code names it, or any code asks after it.

        One that has been written since this worker started is output.
        """
        for file in self._named - self._seen:
            with contextlib.suppress(OSError, ValueError):
                if not file.startswith(self._passed_over) and Path(file).stat().st_mtime < self._started:
                    self._note_content(file)
        self._named.clear()

    def _note_names(self, code: CodeType) -> None:
        if not (is_installed(code.co_filename) or code.co_filename.startswith(self._passed_over)):
            folders = (Path.cwd(), Path(code.co_filename).absolute().parent)
            self._named |= {os.path.normpath(folder / name) for name in _strings_in(code) for folder in folders}

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        """As the last finder, it is asked only for modules that are not there."""
        if self._caller() != _PRELOADED:
            for folder in (folder for folder in path or () if not is_installed(f"{folder}/_")):
                self._note(f"{LISTING}{folder}", look)
            if not path:
                self._note(IMPORT + name, look)

    def _note_file(self, name: str, is_code: bool) -> None:
        file = name if name.startswith("<") else os.path.abspath(name)  # noqa: PTH100  It takes out `..`.
        if package := INSTALLED_PACKAGE.match(file):
            if is_code:
                self._note(package[0])
            elif package[0] not in loaded_before() and "-info/" not in file and not file.endswith((".py", ".pyc")):
                self._note_content(file)
        elif repository := revisions.source_of(file):
            self._note(repository)
        elif not (is_installed(file) or file.startswith(self._passed_over)) and (is_code or self._is_data(file)):
            self._note_content(file)

    def _note_content(self, file: str) -> None:
        """Asking whether it is a file is itself a look, so one that is absent is noted too."""
        if file not in self._seen and Path(file).is_file():
            self._note(file, lambda _: digest_of(Path(file)))

    def _is_data(self, file: str) -> bool:
        """In hidden folders outside the project, libraries keep their caches and secrets."""
        in_the_project = Path(file).is_relative_to(Path.cwd()) and not Path.home().is_relative_to(Path.cwd())
        return not file.endswith(".pyc") and ("/." not in file or in_the_project or not is_installed(self._caller()))

    def _caller(self, stops_at: str = "") -> str:
        """The file of the innermost call outside the standard library and this log."""
        frame: FrameType | None = sys._getframe()
        while frame:
            module = str(frame.f_globals.get("__name__"))
            if module != __name__ and (top := module.partition(".")[0]) not in sys.stdlib_module_names:
                return _PRELOADED if top in self._preloaded else frame.f_code.co_filename
            if stops_at and stops_at in module:
                break
            frame = frame.f_back
        return _PRELOADED

    def _note(self, source: str, digest: Callable[[str], str | None] = lambda _: None) -> None:
        if source not in self._seen:
            # Taking its digest would note it again.
            self._seen.add(source)
            source_log.append(self._log, {source: digest(source)})
