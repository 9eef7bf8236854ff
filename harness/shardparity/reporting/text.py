"""Results as plain text, for the terminal and for pytest alike."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shardparity.core.plan import compact
from shardparity.core.results import Outcome, Result

SHOWN_FINDINGS = 6
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Names and error text come from the code under test, and must not drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def model_label(result: Result) -> str:
    return f"{result.location} ({result.model})" if result.location else result.model


def plan_label(result: Result) -> str:
    options = (result.plan_options | result.options).items()
    return " ".join(
        [
            *(f"{axis}{degree}" for axis, degree in (result.plan or {"pp": 1}).items()),
            *(f"{k}={compact(v)}" for k, v in options),
        ]
    )


def headline(result: Result) -> str:
    return f"{model_label(result)}, {plan_label(result)}, {result.check}"


def explanation(result: Result) -> str:
    """Why a case did not pass, and how to see it again."""
    lines = [result.message]
    lines += [f"also {finding}" for finding in result.findings[1:SHOWN_FINDINGS]]
    lines += [f"note: {note}" for note in result.notes]
    lines += [result.details] if result.details else []
    return harmless("\n".join([*lines, f"repeat with: {result.command}"]))


def environment_line(environment: dict[str, Any], dtype: str, seed: int) -> str:
    devices = Counter(environment["devices"])
    where = ", ".join(f"{count} x {name}" if count > 1 else name for name, count in devices.items())
    return f"torch {environment['torch']}, transformers {environment['transformers']}, {where}, {dtype}, seed {seed}"


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    parts = [f"{counts[Outcome.PASS]} pass"]
    parts += [
        f"{counts[each]} {each}" for each in Outcome if counts[each] and each != Outcome.PASS and not each.is_skip
    ]
    skips = [each for each in Outcome if each.is_skip and counts[each]]
    kinds = f" ({', '.join(f'{counts[each]} {each}' for each in skips)})" if skips else ""
    return ", ".join([*parts, f"{sum(counts[each] for each in skips)} skipped{kinds}"])
