"""Work for a later case, which a worker does while it would be idle. Whatever fails is left to that case to find."""

import contextlib
import os
from pathlib import Path

from shardparity.core.case import Case
from shardparity.ranks.jobs.models import build_for
from shardparity.ranks.jobs.reference import reference_for
from shardparity.ranks.lookahead import RANKS_DONE

_NICENESS = 5


def controls(cases: list[Case], folder: Path | None) -> None:
    """With a folder, only until the ranks have finished that case."""
    # The ranks are waited for, and run against a timeout.
    os.nice(max(0, _NICENESS - os.nice(0)))
    for case in cases:
        with contextlib.suppress(Exception):
            reference_for(case).control(case)
        if folder and (folder / RANKS_DONE).exists():
            break


def model(case: Case) -> None:
    with contextlib.suppress(Exception):
        build_for(case)
