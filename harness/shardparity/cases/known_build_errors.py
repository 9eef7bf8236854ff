"""Says in words why a tiny model fails without any split, where that is known."""

from functools import cache

from shardparity.cases.spec import ModelSpec, Source
from shardparity.system.files import read_fixture


def explained(spec: ModelSpec, failure: str) -> str:
    """Not under a recipe of the user's, which may have met another obstacle."""
    is_as_shipped = spec.source is Source.TINY and not spec.recipes
    known = _known().get(spec.class_name) if is_as_shipped else None
    return f"{known}; {failure}" if known else failure


@cache
def _known() -> dict[str, str]:
    return read_fixture("obstacles.toml")
