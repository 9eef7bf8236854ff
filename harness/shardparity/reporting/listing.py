"""The text of `shardparity list`."""

from collections.abc import Iterator, Mapping, Sequence

from shardparity.core.coverage import TensorCoverage
from shardparity.core.spec import ModelSpec, Source


def family_lines(specs: Sequence[ModelSpec], coverage: TensorCoverage | str | None) -> Iterator[str]:
    first = specs[0]
    yield first.model_type + (f" ({first.location})" if first.location else "")
    yield from (f"  {spec.class_name:<44} {spec.task}" for spec in specs)
    if isinstance(coverage, str):
        yield f"  tp: unknown, since {coverage}"
    elif coverage:
        yield f"  tp policies: {', '.join(coverage.policies) or 'none'}"
        if first.source is not Source.TINY and coverage.policies:
            yield f"  tp sizes: {', '.join(map(str, coverage.sizes)) or 'none'}"
        if coverage.share:
            yield f"  tp 2 leaves a rank {coverage.share:.0%} of the block weights"
        yield from (f"  tp leaves whole, since {why}: {', '.join(paths)}" for why, paths in coverage.whole.items())


def policy_lines(name: str, roles: Mapping[str, Sequence[str]]) -> Iterator[str]:
    yield name
    yield from (f"  {role}: {', '.join(names)}" for role, names in roles.items() if names)
