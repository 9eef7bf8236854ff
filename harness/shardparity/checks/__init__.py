"""One module a check. Each has `observe(subject)`, which runs unchanged on the reference and on the twin."""

from importlib import import_module
from typing import Any

NAMES = ("forward", "roundtrip")


def load_check(name: str) -> Any:
    return import_module(f"{__name__}.{name}")
