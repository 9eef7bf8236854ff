"""Work for a later case, which a worker does while it would be idle. Whatever fails is left to that case to find."""

import contextlib

from shardparity.core.case import Case
from shardparity.ranks.jobs.models import build_for
from shardparity.ranks.jobs.reference import reference_for


def control(case: Case) -> None:
    with contextlib.suppress(Exception):
        reference_for(case).control(case)


def model(case: Case) -> None:
    with contextlib.suppress(Exception):
        build_for(case)
