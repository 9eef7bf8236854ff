"""One HTML file that opens offline. Results are data in it, which its script only ever sets as text."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from string import Template
from typing import Any

from shardparity.config.parallelizers import DEFAULT_PARALLELIZER
from shardparity.reporting.changes import Kind, environment_changes
from shardparity.reporting.comparison import by_hardware, latest_changes, subject, verdict_line
from shardparity.reporting.text import explanation, model_label, outcome_label, plan_label, tally
from shardparity.results.result import Outcome, Result
from shardparity.results.run_file import Run
from shardparity.system.files import fixture_path

MOST_NIGHTS = 30
_MOST_CHARACTERS = 6000


def page(runs: Sequence[Run]) -> str:
    machines = [_machine(label, own[-MOST_NIGHTS:]) for label, own in by_hardware(runs).items()]
    # No `<` is left to end the script element with.
    data = json.dumps(machines, separators=(",", ":")).replace("<", "\\u003c")
    parts = {
        name: fixture_path(f"report/{name}").read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "page.js")
    }
    digest = base64.b64encode(hashlib.sha256(parts["page.js"].encode()).digest()).decode()
    return Template(parts["page.html"]).substitute(
        style=parts["page.css"], script=parts["page.js"], digest=digest, data=data
    )


def _machine(label: str, runs: list[Run]) -> dict[str, Any]:
    latest, changes = runs[-1], latest_changes(runs)
    nights = [{result.id: result for result in run.results} for run in runs]
    places = {result.id: index for index, result in enumerate(latest.results)}
    return {
        "label": label,
        "tally": tally(latest.results) + ("" if latest.complete else "; cut short"),
        "verdict": verdict_line(changes),
        "regressed": any(change.kind.is_regression for change in changes),
        "environment": {key: str(value) for key, value in latest.environment.items() if value is not None},
        "environmentChanges": environment_changes(runs[-2], latest) if len(runs) > 1 else [],
        "changes": [
            [change.kind, subject(change), change.detail, places.get(change.result.id) if change.result else None]
            for change in changes
            if change.kind is not Kind.ADDED
        ],
        "nights": [_night(run) for run in runs],
        "results": [_result(result, [night.get(result.id) for night in nights]) for result in latest.results],
    }


def _state(result: Result) -> str:
    if not result.expected:
        return "fail"
    return "pass" if result.outcome is Outcome.PASS else "skip" if result.outcome.is_skip else "known"


def _night(run: Run) -> dict[str, Any]:
    ratios = [result.ratio for result in run.results if result.outcome is Outcome.PASS and result.ratio is not None]
    return {
        "started": f"{run.started:%Y-%m-%d %H:%M}",
        "counts": Counter(map(_state, run.results)),
        "ratio": max(ratios, default=None),
        "seconds": round(sum(result.seconds for result in run.results)),
    }


def _result(result: Result, nights: list[Result | None]) -> dict[str, Any]:
    row = {
        "model": model_label(result),
        "plan": " ".join([plan_label(result), *[result.parallelizer] * (result.parallelizer != DEFAULT_PARALLELIZER)]),
        "check": " ".join(
            filter(None, [result.check, result.variant, result.dtype if result.dtype != "float32" else ""])
        ),
        "state": _state(result),
        "outcome": outcome_label(result),
        "ratio": result.ratio and float(f"{result.ratio:.3g}"),
        "nights": "".join(_state(each)[0] if each else "-" for each in nights),
    }
    if row["state"] == "pass":
        return row
    text = explanation(result.model_copy(update={"command": "", "script": None}))[:_MOST_CHARACTERS]
    return row | {"text": text, "command": result.command, "layers": result.by_layer, "limit": result.limit}
