"""Writes a report, as HTML or Markdown by its name."""

from collections.abc import Sequence
from pathlib import Path

from shardparity.core.errors import UsageError
from shardparity.core.files import explain_unwritable, write_atomically
from shardparity.core.run import Run
from shardparity.reporting.comparison import markdown
from shardparity.reporting.page import page

_FORMATS = {".html": page, ".htm": page, ".md": markdown}


def require_a_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"{path} is no name for a report; end it in .html or .md")


def write_report(runs: Sequence[Run], path: Path) -> None:
    require_a_format(path)
    for run in runs:
        require_whole(run)
    # A run that is given twice would be compared with itself, and show no change.
    distinct = [run for index, run in enumerate(runs) if not any(map(run.is_same, runs[:index]))]
    try:
        write_atomically(path, _FORMATS[path.suffix.lower()](distinct).encode(errors="backslashreplace"))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {explain_unwritable(error, 'name another file')}") from None


def require_whole(run: Run) -> None:
    if run.shard and run.shard.count > 1:
        raise UsageError(f"{run.path} is one shard of {run.shard.count}; join them with `shardparity merge` first")
