"""Results as plain text, for the terminal and for pytest alike."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from shardparity.config.plan import compact
from shardparity.results.result import AUDIT, Diagnosis, Finding, Outcome, Result

SHOWN_FINDINGS = 6
SHOWN_CHANGES = 4
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_terminal(text: str) -> str:
    """Names and error text come from the code under test, and must not drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(escape_terminal(text), style), soft_wrap=True)


def model_label(result: Result) -> str:
    return f"{result.location} ({result.model})" if result.location else result.model


def plan_label(result: Result) -> str:
    options = (result.plan_options | result.options).items()
    whole = {"dp" if result.source == AUDIT else "pp": 1}
    degrees = (f"{axis}{degree}" for axis, degree in (result.plan or whole).items())
    return " ".join([*degrees, *(f"{name}={compact(value)}" for name, value in options)])


def headline(result: Result) -> str:
    return f"{model_label(result)}, {plan_label(result)}, {result.check}"


def explanation(result: Result) -> str:
    """Why a case did not pass, and how to see it again."""
    lines = [result.message]
    if result.outcome is Outcome.MISMATCH:
        lines += [f"also {finding}" for finding in _varied(result.findings)[1:]]
    else:
        lines += [f"before that, {finding}" for finding in _varied(result.findings)]
    lines += diagnosis_lines(result.diagnosis) if result.diagnosis else []
    lines += [f"note: {note}" for note in result.notes]
    lines += [result.details] if result.details else []
    lines += [
        f"{label}: {text}" for label, text in (("repeat with", result.command), ("script", result.script)) if text
    ]
    return escape_terminal("\n".join(lines))


def _varied(findings: Sequence[Finding]) -> list[Finding]:
    """Each value once, however many ranks have it wrong."""
    firsts = {finding.value: finding for finding in reversed(findings)}
    return [finding for finding in findings if firsts[finding.value] is finding][:SHOWN_FINDINGS]


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    lines = [f"diagnosis: {diagnosis.message}"] if diagnosis.message else []
    changed = [f"after loading, {name} {how}" for name, how in diagnosis.changed.items()]
    lines += [f"diagnosis: {line}" for line in changed[:SHOWN_CHANGES]]
    if len(changed) > SHOWN_CHANGES:
        lines.append(f"diagnosis: {len(changed) - SHOWN_CHANGES} more that differ after loading are in the run file")
    return lines + [f"pattern: {particulars}" for particulars in diagnosis.patterns.values()]


def environment_line(environment: dict[str, Any], dtype: str, seed: int) -> str:
    devices = Counter(environment["devices"])
    where = ", ".join(f"{count} x {name}" if count > 1 else name for name, count in devices.items())
    where += f" (since {why})" if (why := environment.get("passed_over")) else ""
    return f"torch {environment['torch']}, transformers {environment['transformers']}, {where}, {dtype}, seed {seed}"


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    parts = [f"{counts[Outcome.PASS]} pass"]
    parts += [
        f"{counts[each]} {each}" for each in Outcome if counts[each] and each != Outcome.PASS and not each.is_skip
    ]
    skips = [each for each in Outcome if each.is_skip and counts[each]]
    kinds = f" ({', '.join(f'{counts[each]} {each}' for each in skips)})" if skips else ""
    listed = [result.expected for result in results if result.expectation and not result.outcome.is_skip]
    foreseen = {"as expected": sum(listed), "unexpected pass": listed.count(False)}
    remarks = [f"{count} {what}" for what, count in foreseen.items() if count]
    return "; ".join([", ".join([*parts, f"{sum(counts[each] for each in skips)} skipped{kinds}"]), *remarks])


def outcome_label(result: Result) -> str:
    if result.expectation is None or result.outcome.is_skip:
        return result.outcome
    return f"{'expected' if result.expected else 'unexpected'} {result.outcome}"
