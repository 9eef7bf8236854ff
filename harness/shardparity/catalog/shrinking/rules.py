"""What fixtures/shrink.toml says about a field's name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from shardparity.system.files import read_fixture

Fields = dict[str, Any]


@cache
def rules() -> dict[str, Any]:
    return read_fixture("shrink.toml")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@cache
def is_kind(name: str, kind: str) -> bool:
    return matches(name, rules()["kinds"][kind])


@cache
def cap_of(name: str) -> int | None:
    return next((rule["value"] for rule in rules()["caps"] if matches(name, rule["names"])), None)


def is_integers(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(type(item) is int for item in value)


def is_staged(fields: Fields) -> bool:
    """Its layers come in stages of growing width, as in most convolutional networks."""
    return any(is_kind(name, "stages") and is_integers(value) for name, value in fields.items())
