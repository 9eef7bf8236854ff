"""Finds the lines of the user's own code that a rank does not reach, with coverage.py."""

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from shardparity.results.result import Unreached
from shardparity.results.sources import OWN_PACKAGE
from shardparity.system.errors import UsageError
from shardparity.system.importing import INSTALLED_PACKAGE, is_installed

# Other processes than the ranks call these.
_CALLED_ELSEWHERE = ("declines", "script", "length_multiple", "rows_multiple")


@contextlib.contextmanager
def unreached_lines(parallelizer: Any, model: nn.Module, builder: str) -> Iterator[Unreached]:
    """What is yielded is filled in at the end, for the parallelizer's file and the others of its project that ran."""
    if find_spec("coverage") is None:
        raise UsageError("--cover needs coverage.py; run: pip install 'shardparity[cover]'")
    import coverage

    modules = {builder.partition(":")[0], *(type(each).__module__ for each in model.modules())}
    of_the_model = {getattr(sys.modules.get(name), "__file__", None) for name in modules}
    folders = {Path.cwd(), _home_of(_file_of(parallelizer))}
    measure = coverage.Coverage(data_file=None, config_file=False, include=[f"{each}/*" for each in folders])
    measure.set_option("run:disable_warnings", ["no-data-collected", "already-imported"])
    lines: Unreached = {}
    with measure.collect():
        yield lines
    data, main = measure.get_data(), _file_of(parallelizer)
    for path in {main, *(Path(each) for each in data.measured_files() - of_the_model if data.lines(each))}:
        is_users = not is_installed(str(path)) or (is_installed(str(main)) and path.is_relative_to(_home_of(main)))
        if is_users and path.is_file() and not path.is_relative_to(OWN_PACKAGE):
            _, statements, _, missing, _ = measure.analysis2(str(path))
            name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
            lines[name] = _by_function(ast.parse(path.read_bytes()), set(statements), set(missing))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    import coverage

    measure = coverage.Coverage.current()
    assert measure is not None
    measure.stop()
    try:
        yield
    finally:
        measure.start()


def _file_of(parallelizer: Any) -> Path:
    owner = getattr(parallelizer, "function", None) or parallelizer
    code = getattr(inspect.unwrap(getattr(owner, "parallelize", owner)), "__code__", None)
    return Path(code.co_filename if code else __file__).absolute()


def _home_of(file: Path) -> Path:
    package = INSTALLED_PACKAGE.match(str(file))
    return Path(package[0]) if package and package[0] != str(file) else file.parent


def _by_function(tree: Any, statements: set[int], missing: set[int], prefix: str = "") -> dict[str, list[int]]:
    """What runs on import is left out. A function within another counts as a part of that."""
    found: dict[str, list[int]] = {}
    for node in ast.iter_child_nodes(tree):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found |= _by_function(
                node, statements, missing, prefix + (f"{node.name}." if isinstance(node, ast.ClassDef) else "")
            )
        elif node.name not in _CALLED_ELSEWHERE:
            body = statements & set(range(node.body[0].lineno, (node.end_lineno or 0) + 1))
            found[prefix + node.name] = [0] * (body <= missing) + sorted(body & missing)
    return {name: lines for name, lines in found.items() if any(lines)}
