"""When a fault strikes: a test of one fact about a call, written like `rows>8`."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class Facts:
    """About one call. A number is None where the call has no such thing."""

    given: frozenset[str]
    rows: int
    length: int | None
    """Tokens of a text, frames of a sound, or patches along an image's side."""
    target_length: int | None
    position: int | None
    """The highest."""
    mask: str
    cache: str
    mode: str
    attention: str
    frozen: str
    call: str
    shape: str


_TESTS: dict[str, tuple[Callable[[Any, Any], bool], str]] = {
    "=": (operator.eq, "is"),
    ">": (operator.gt, "is above"),
    "<": (operator.lt, "is below"),
    "%": (lambda number, block: number % block == 0, "is a multiple of"),
    "!%": (lambda number, block: number % block != 0, "is no multiple of"),
    "+": (operator.contains, "is given"),
    "-": (lambda given, name: name not in given, "is left out"),
}
_NUMBERS = {
    "rows": "the number of rows",
    "length": "the length",
    "target_length": "the decoder's length",
    "position": "the highest position",
}
STATES = {
    "mask=none": "there is no mask",
    "mask=ones": "the mask is all ones",
    "mask=left": "rows are padded on the left",
    "mask=right": "rows are padded on the right",
    "cache=empty": "nothing is cached",
    "cache=one": "one token follows a cache",
    "cache=several": "several tokens follow a cache",
    "mode=train": "the mode is train",
    "mode=eval": "the mode is eval",
    "attention=eager": "attention is eager",
    "attention=sdpa": "attention is sdpa",
    "frozen=something": "something is frozen",
    "frozen=nothing": "nothing is frozen",
    "call=later": "it is not the first call",
    "shape=changed": "the shape has changed since the last call",
}


@dataclass(frozen=True)
class Condition:
    fact: str
    test: str
    value: int | str

    @classmethod
    def parse(cls, text: str) -> Self:
        if found := re.fullmatch(rf"({'|'.join(_NUMBERS)})([=><%]|!%)([1-9]\d{{0,8}})", text):
            return cls(found[1], found[2], int(found[3]))
        if found := re.fullmatch(r"given([+-])(\w+)", text):
            return cls("given", found[1], found[2])
        if text in STATES:
            return cls(*text.partition("="))
        facts = ", ".join(field.name for field in fields(Facts))
        raise ValueError(f"'{text}' is no condition; write one like rows>8, mode=train or given+labels, on {facts}")

    def admits(self, value: Any) -> bool:
        return value is not None and _TESTS[self.test][0](value, self.value)

    def holds(self, facts: Facts) -> bool:
        return self.admits(getattr(facts, self.fact))

    def __str__(self) -> str:
        if self.fact == "given":
            return f"{self.value} {_TESTS[self.test][1]}"
        if self.fact in _NUMBERS:
            return f"{_NUMBERS[self.fact]} {_TESTS[self.test][1]} {self.value}"
        return STATES[f"{self.fact}={self.value}"]
