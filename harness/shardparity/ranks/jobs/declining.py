"""Asks the parallelizer whether it takes a case. Only the asking runs against the case's timeout."""

from collections.abc import Callable
from functools import partial

from shardparity.core.case import Case
from shardparity.parallelizers.protocol import reason_to_decline
from shardparity.ranks.jobs.models import build_for
from shardparity.ranks.jobs.reference import or_unavailable, reference_for
from shardparity.ranks.jobs.setup import parallelizer_for

_questions: list[Callable[[], str | None]] = []


def prepare(case: Case, registering: dict[str, str]) -> None:
    parallelizer = parallelizer_for(case.settings, registering)
    # The reference process will want the whole reference anyway. A process forked for this question will not.
    is_built_in = case.settings.parallelizer == "builtin"
    model = reference_for(case).model if is_built_in else or_unavailable(lambda: build_for(case).model)
    _questions.append(partial(reason_to_decline, parallelizer, model, case.plan))


def ask() -> str | None:
    return _questions.pop()()
