"""An audit's verdicts as ordinary results, one for each stage."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from shardparity.audit import verdicts
from shardparity.audit.exchange import STAGES
from shardparity.audit.verdicts import Judged
from shardparity.config.audit import Audit
from shardparity.results.result import AUDIT, Failure, Finding, Outcome, Result, StepVerdict, Verdict, kind_of

_MOST_FINDINGS = 20
_STEPS = TypeAdapter(list[Judged])


def audit_environment(settings: Audit, found: Mapping[str, Any]) -> dict[str, Any]:
    environment = {"shardparity": version("shardparity"), **found.get("environment", {})}
    return environment | {"hardware": settings.hardware or ", ".join(environment.get("devices", ["unknown"]))}


def audit_results(
    settings: Audit, found: Mapping[str, Any], failure: Failure | None, notes: Sequence[str], seconds: float
) -> list[Result]:
    results = []
    for stage in STAGES:
        steps = _STEPS.validate_python(found.get("stages", {}).get(stage, []))
        verdict = _verdict(steps)
        # What was wrong before the script or the judge failed still stands. Nothing else does.
        if failure and verdict.outcome is not Outcome.MISMATCH:
            message, details = map(settings.without_secrets, (failure.message, failure.details))
            verdict = Verdict(outcome=failure.outcome, message=message, details=details)
        outcome = verdict.outcome
        results.append(
            Result(
                **dict(verdict) | {"notes": [*notes, *verdict.notes]},
                **dict.fromkeys(("model_type", "task", "variant"), ""),
                id=f"{AUDIT}:{settings.label}/{stage}",
                model=found.get("facts", {}).get("model", "unknown"),
                source=AUDIT,
                location=settings.label,
                parallelizer="script",
                plan={axis: degree for axis, degree in found.get("plan", {}).items() if degree > 1},
                plan_options={},
                options={},
                check=stage,
                dtype=found.get("dtype", "float32"),
                seed=0,
                expected=outcome is Outcome.PASS or (outcome.is_skip and not settings.strict),
                seconds=round(seconds / len(STAGES), 3),
                command=settings.repeat_command(),
                ran=found.get("facts", {}),
                steps=[_step(each) for each in steps],
            )
        )
    return results


def _outcome(judged: Judged) -> Outcome:
    return Outcome.UNSUPPORTED if judged.outcome == verdicts.NOTHING else Outcome(judged.outcome)


def _step(judged: Judged) -> StepVerdict:
    return StepVerdict(
        step=judged.step, outcome=_outcome(judged), ratio=judged.ratio, label_weights=judged.label_weights
    )


def _verdict(steps: list[Judged]) -> Verdict:
    """The first step that is wrong, or else the first that could not be judged."""
    order = (verdicts.MISMATCH, verdicts.ERROR, verdicts.SKIP, verdicts.PASS, verdicts.NOTHING)
    first = min(steps, key=lambda each: order.index(each.outcome), default=Judged(verdicts.SKIP))
    alike = [each for each in steps if each.outcome == first.outcome]
    is_of_one_step = first.step and (first.outcome == verdicts.MISMATCH or len(alike) < len(steps))
    shown = [first] if first.outcome == verdicts.MISMATCH else alike
    return Verdict(
        outcome=_outcome(first),
        message=f"step {first.step}: {first.message}" if first.message and is_of_one_step else first.message,
        ratio=max((each.ratio for each in shown if each.ratio is not None), default=None),
        limit=first.limit,
        values=sum(each.values for each in shown),
        findings=[Finding(**vars(each)) for each in first.differences[:_MOST_FINDINGS]],
        wrong=sorted({kind_of(difference.value) for each in alike for difference in each.differences}),
        blind=sorted({name for each in alike for name in each.blind}),
        notes=list(dict.fromkeys(note for each in steps for note in each.notes)),
    )
