"""The text of `shardparity list`."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardparity.cases.coverage import NO_EXPERTS, Coverage, TensorCoverage
from shardparity.cases.spec import ModelSpec, Source
from shardparity.reporting.text import escape_terminal


def print_coverage(found: Iterable[Coverage], wants_json: bool) -> None:
    """Text comes type by type, since each takes a moment."""
    every = []
    for coverage in found:
        every.append(_as_json(coverage))
        if not wants_json:
            print(escape_terminal("\n".join(_family_lines(coverage))), flush=True)
    covered = sum(each["covered"] for each in every)
    print(json.dumps(every, indent=1) if wants_json else f"{len(every)} listed, {covered} covered")


def print_policies(policies: Sequence[tuple[str, Mapping[str, Sequence[str]]]], wants_json: bool) -> None:
    lines = (line for policy in policies for line in _policy_lines(*policy))
    print(json.dumps(dict(policies), indent=1) if wants_json else escape_terminal("\n".join(lines)))


def _family_lines(coverage: Coverage) -> Iterator[str]:
    first = coverage.classes[0]
    name = first.model_type + (f" ({first.location})" if first.location else "")
    if coverage.reason:
        yield f"{name}: not covered: {coverage.reason}"
    else:
        yield f"{name}: {', '.join(coverage.splits)}" + (", with a recipe" if coverage.uses_a_recipe else "")
    yield from (f"  {spec.class_name:<44} {spec.task}" for spec in coverage.classes)
    yield from (f"  note: {note}" for note in coverage.notes)
    yield from (f"  no {axis}: {why}" for axis, why in coverage.declined.items() if why != NO_EXPERTS)
    yield from _tensor_lines(first, coverage.tensor)


def _as_json(coverage: Coverage) -> dict[str, Any]:
    return {
        "model_type": coverage.classes[0].model_type,
        "covered": coverage.reason is None,
        "reason": coverage.reason,
        "recipe": coverage.uses_a_recipe,
        "splits": coverage.splits,
        "declined": coverage.declined,
        "notes": coverage.notes,
        "classes": [{"name": spec.class_name, "task": spec.task} for spec in coverage.classes],
    }


def _tensor_lines(first: ModelSpec, coverage: TensorCoverage | str | None) -> Iterator[str]:
    if isinstance(coverage, str):
        yield f"  tp: unknown, since {coverage}"
    elif coverage:
        yield f"  tp policies: {', '.join(coverage.policies) or 'none'}"
        if first.source is not Source.TINY and coverage.policies:
            yield f"  tp sizes: {', '.join(map(str, coverage.sizes)) or 'none'}"
        if coverage.share:
            yield f"  tp 2 leaves a rank {coverage.share:.0%} of the block weights"
        yield from (f"  tp leaves whole, since {why}: {', '.join(paths)}" for why, paths in coverage.whole.items())


def _policy_lines(name: str, roles: Mapping[str, Sequence[str]]) -> Iterator[str]:
    yield name
    yield from (f"  {role}: {', '.join(names)}" for role, names in roles.items() if names)
