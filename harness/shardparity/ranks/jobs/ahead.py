"""Work for a later case, which a worker does while it would be idle. Whatever fails is left to that case to find."""

import contextlib
import os
from pathlib import Path

from shardparity.core.case import Case
from shardparity.ranks.jobs.models import build_for
from shardparity.ranks.jobs.reference import reference_for
from shardparity.ranks.lookahead import RANKS_DONE


def controls(cases: list[Case], folder: Path) -> None:
    for case in cases:
        with contextlib.suppress(Exception):
            reference_for(case).control(case)
        if (folder / RANKS_DONE).exists():
            break


def model(case: Case) -> None:
    with contextlib.suppress(Exception):
        build_for(case)


def give_way() -> None:
    """Ranks can share a core. The reference process has only one, so it would be the last to finish."""
    os.nice(5)
