"""Writes a report, as HTML or Markdown by its name."""

import re
from collections.abc import Sequence
from pathlib import Path

from shardparity.reporting.comparison import markdown
from shardparity.reporting.page import page
from shardparity.results.run_file import Run
from shardparity.system.errors import UsageError
from shardparity.system.files import write_atomically, writing

_FORMATS = {".html": page, ".htm": page, ".md": markdown}
_BEGINNING = re.compile(rb"## shardparity on `|<!doctype html>.*<title>shardparity report</title>", re.DOTALL)
_HEAD_BYTES = 1000


def require_a_place(path: Path) -> None:
    """Only an earlier report is overwritten."""
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"{path} is no name for a report; end it in .html or .md")
    try:
        if path.exists() and not (path.is_file() and _is_a_report(path)):
            raise UsageError(f"{path} exists and is not a report; remove it, or name another file")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; name another file") from None


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or bool(_BEGINNING.match(head))


def write_report(runs: Sequence[Run], path: Path) -> None:
    require_a_place(path)
    for run in runs:
        require_whole(run)
    # A run that is given twice would be compared with itself, and show no change.
    distinct = [run for index, run in enumerate(runs) if not any(map(run.is_same, runs[:index]))]
    with writing(path, "name another file"):
        write_atomically(path, _FORMATS[path.suffix.lower()](distinct).encode(errors="backslashreplace"))


def require_whole(run: Run) -> None:
    if run.shard and run.shard.count > 1:
        raise UsageError(f"{run.path} is one shard of {run.shard.count}; join them with `shardparity merge` first")
