"""One HTML file that opens offline. Results are data in it, which its script only ever sets as text."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from string import Template
from typing import Any

from shardparity.config.parallelizers import DEFAULT_PARALLELIZER
from shardparity.reporting.changes import Change, Kind, environment_changes
from shardparity.reporting.comparison import subject, verdict_line
from shardparity.reporting.series import Known, by_series, due, is_misdated, latest_changes
from shardparity.reporting.text import diagnosis_lines, explanation, model_label, outcome_label, plan_label, tally
from shardparity.results.result import AUDIT, Outcome, Result
from shardparity.results.run_file import Run
from shardparity.system.files import fixture_path

_MOST_CHARACTERS, _MOST_OF_A_PAST_MESSAGE = 100_000, 600
_SCRIPTS = ("elements", "data", "address", "charts", "details", "machines", "audits", "grid", "start")


def page(runs: Sequence[Run]) -> str:
    machines = [_machine(label, own) for label, own in by_series(runs).items()]
    # No `<` is left to end the script element with.
    data = json.dumps(machines, separators=(",", ":")).replace("<", "\\u003c")
    script = "".join(_part(f"{name}.js") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(_part("page.html")).substitute(style=_part("page.css"), script=script, digest=digest, data=data)


def _part(name: str) -> str:
    return fixture_path(f"report/{name}").read_text(encoding="utf-8")


def _machine(label: str, runs: list[Run]) -> dict[str, Any]:
    latest, every = runs[-1], latest_changes(runs)
    changes = [change for change in every if change.kind is not Kind.ADDED]
    nights = [{result.id: result for result in run.results} for run in runs]
    shown = [*latest.results, *(each.result for each in changes if each.result and each.result.id not in nights[-1])]
    places = {result.id: index for index, result in enumerate(shown)}
    by_id = {change.result.id: change for change in reversed(changes) if change.result}
    return {
        "label": label,
        "tally": tally(latest.results),
        "verdict": verdict_line(every),
        "regressed": any(change.kind.is_regression for change in changes),
        "against": _date(runs[-2]) if len(runs) > 1 else None,
        "due": due(runs).isoformat(),
        "isMisdated": is_misdated(latest),
        "environment": {key: str(value) for key, value in latest.environment.items() if value is not None},
        "environmentChanges": environment_changes(runs[-2], latest) if len(runs) > 1 else [],
        "changes": [
            [each.kind, subject(each), each.detail, each.result and places[each.result.id]] for each in changes
        ],
        "nights": list(map(_night, runs, accumulate(runs, Known.after, initial=Known()))),
        "results": [_result(each, [night.get(each.id) for night in nights], by_id.get(each.id)) for each in shown],
    }


def _state(result: Result) -> str:
    if not result.expected:
        return "fail"
    return "pass" if result.outcome is Outcome.PASS else "skip" if result.outcome.is_skip else "known"


def _date(run: Run) -> str:
    return f"{run.started:%Y-%m-%d %H:%M}"


def _night(run: Run, before: Known) -> dict[str, Any]:
    ratios = [result.ratio for result in run.results if result.outcome is Outcome.PASS and result.ratio is not None]
    return {
        "started": _date(run),
        "time": run.started.isoformat(),
        "complete": run.complete,
        "counts": Counter(map(_state, run.results)) + Counter(missing=len(before.missing_from(run))),
        "ratio": max(ratios, default=None),
        "seconds": round(sum(result.seconds for result in run.results)),
    }


def _result(result: Result, nights: list[Result | None], change: Change | None) -> dict[str, Any]:
    is_worse = change is not None and change.kind is not Kind.FIXED and _state(result) == "pass"
    row: dict[str, Any] = {
        "id": result.id,
        "model": model_label(result),
        "plan": " ".join([plan_label(result), *[result.parallelizer] * (result.parallelizer != DEFAULT_PARALLELIZER)]),
        "check": " ".join(
            filter(None, [result.check, result.variant, result.dtype if result.dtype != "float32" else ""])
        ),
        "state": "worse" if is_worse else _state(result),
        "outcome": outcome_label(result),
        "ratio": _rounded(result.ratio),
        "limit": result.limit,
        "command": result.command,
        "kind": change and change.kind,
        "history": [each and _in_brief(each) for each in nights],
    }
    # For a failure or a skip, its own message says the same.
    if change and not change.detail.startswith(f"{result.outcome}:"):
        row["change"] = f"{change.kind}: {change.detail}"
    if nights[-1] is None or (change and change.kind is Kind.LAST_SEEN_FAILING):
        return row | {"state": "missing", "outcome": "no result", "ratio": None}
    return (
        row
        | (_of_an_audit(result) if result.source == AUDIT else {})
        | (_why(result) if _state(result) != "pass" else {})
    )


def _rounded(ratio: float | None) -> float | None:
    return ratio and float(f"{ratio:.3g}")


def _in_brief(result: Result) -> list[Any]:
    why = [_shortened(result.message, _MOST_OF_A_PAST_MESSAGE)] * (_state(result) != "pass")
    return [_state(result), _rounded(result.ratio), *why]


def _why(result: Result) -> dict[str, Any]:
    found = result.diagnosis
    text = explanation(result.model_copy(update={"command": "", "script": None, "diagnosis": None}))
    return {
        "diagnosis": "\n".join(diagnosis_lines(found)) if found else "",
        "module": found and (found.module or found.parameter),
        "text": _shortened(text, _MOST_CHARACTERS),
        "layers": result.by_layer,
    }


def _of_an_audit(result: Result) -> dict[str, Any]:
    def state(outcome: Outcome) -> str:
        return "pass" if outcome is Outcome.PASS else "skip" if outcome.is_skip else "fail"

    steps = [
        {"number": each.step, "state": state(each.outcome), "ratio": each.ratio, "weights": each.label_weights}
        for each in result.steps
    ]
    return {"stage": result.check, "ran": result.ran, "steps": steps}


def _shortened(text: str, most: int) -> str:
    """In the middle, since a traceback ends with its exception."""
    if len(text) <= most:
        return text
    gap = f"[{len(text) - most:,} characters are left out; the run file has them]"
    return f"{text[: most // 2]} {gap} {text[-most // 2 :]}"
