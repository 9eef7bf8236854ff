"""From every rank's observation to one outcome."""

import math
import re
import statistics
from collections.abc import Callable
from dataclasses import replace

from shardparity.compare.baseline import Baseline
from shardparity.compare.differences import compare
from shardparity.compare.observation import Observation
from shardparity.compare.own_parts import excuse_other_stages_caches, pool_heads
from shardparity.compare.standard import LIMITS
from shardparity.config.call_kinds import how_to_do_without, how_to_skip, names_of, unkeyed
from shardparity.config.plan import Plan
from shardparity.results.result import Diagnosis, Failure, Finding, Outcome, Verdict, kind_of
from shardparity.system.errors import some_of

MAX_FINDINGS = 20
# With one row, all of a call's error may come from one number, such as a logit. A right split then exceeds ten times
# the largest of three runs about once in a thousand calls. So within this many limits, more runs are taken.
CLOSE_CALL = 10
_LAYERS = (re.compile(r"(\w*hidden_states)\[(\d+)\]"), re.compile(r" of ([\w.]+?)\.(\d+)\."))
Diagnose = Callable[[list[Baseline], list[Observation], list[Finding]], Diagnosis]


def decide(
    baselines: list[Baseline],
    observations: list[Observation],
    lacking_evidence: str | None = None,
    *,
    plan: Plan | None = None,
    device: Verdict | None = None,
    failure: Failure | None = None,
    diagnose: Diagnose | None = None,
) -> Verdict:
    """The one place where an outcome is decided. It changes none of its arguments, and needs no process or case.

    Each rank has the baseline of its own rows. `lacking_evidence` says why no split can be seen, if none can. `device`
    is the verdict on the unsplit model against the CPU. After a `failure`, the observations are of the finished parts.
    """
    observations = [replace(seen, values=dict(seen.values), elsewhere=set(seen.elsewhere)) for seen in observations]
    references, notes = [baseline.observation for baseline in baselines], []
    if plan and observations and (pooled := pool_heads(plan, references, observations)):
        notes.append(f"each rank returned its own heads, which were judged side by side: {some_of(pooled)}")
    if plan and observations and excuse_other_stages_caches(plan, references, observations):
        notes.append("each stage returned the cache of its own layers")
    if failure and not observations:
        return failure.verdict()
    verdict = _compare(baselines, observations, lacking_evidence, diagnose)
    verdict.notes += notes
    if failure:
        return failure.verdict(verdict if verdict.findings else None)
    if device:
        is_to_blame = device.outcome is Outcome.MISMATCH and verdict.outcome is not Outcome.MISMATCH
        # The device's verdict has had its further runs.
        verdict = device.model_copy(update={"may_be_chance": False}) if is_to_blame else verdict
        verdict.device_ratio = device.ratio
    return verdict


def _compare(
    baselines: list[Baseline], observations: list[Observation], lacking_evidence: str | None, diagnose: Diagnose | None
) -> Verdict:
    ranks = [compare(baselines[rank], seen, rank) for rank, seen in enumerate(observations) if not seen.absent]
    failed = [finding for rank in ranks for finding in rank.failed]
    passed = [finding for rank in ranks for finding in rank.passed]
    baseline = baselines[-1]
    main, blind = baseline.observation.main, list(dict.fromkeys(name for each in baselines for name in each.blind))

    notes = []
    if padded := names_of(name for rank in ranks for name in rank.in_padding):
        notes.append(f"differences at padded positions only, which do not count: {some_of(padded)}")

    if failed:
        # The main output first, since that is what users know the model by.
        failed.sort(key=lambda finding: finding.key != main)
        others = len({finding.value for finding in failed}) - 1
        outcome = Outcome.MISMATCH
        message = str(failed[0]) + (f" ({others} more value{'s' * (others > 1)} wrong)" if others else "")
        missing = [each.value for each in failed if each.message.startswith("is missing") and "states" in each.value]
        is_about_those = failed[0].value in missing
        message += how_to_do_without(missing * is_about_those) or how_to_skip(
            _kinds_to_blame(baseline.observation.calls, failed)
        )
    elif reason := lacking_evidence or _own_reason(observations) or _blindness(baseline, blind, answered=bool(ranks)):
        outcome, message = Outcome.INCONCLUSIVE, reason
    else:
        outcome, message = Outcome.PASS, ""

    worst, of_main = _worst(failed or passed), _worst([each for each in (*failed, *passed) if each.key == main])
    limit = next((standard.limit for standard in baseline.standards.values()), None)
    return Verdict(
        outcome=outcome,
        message=message,
        ratio=worst.ratio if worst else None,
        error=worst.error if worst else None,
        noise=worst.noise if worst else None,
        may_be_chance=_may_be_chance(failed, passed, limit, len(baseline.observation.calls)),
        main_error=of_main.error if of_main else None,
        main_noise=of_main.noise if of_main else None,
        limit=limit,
        values=sum(not observations[-1].waives(name) for name in baseline.observation.values),
        findings=failed[:MAX_FINDINGS],
        wrong=list(dict.fromkeys(kind_of(finding.value) for finding in failed)),
        diagnosis=diagnose(baselines, observations, failed) if diagnose and failed else None,
        blind=_blind_in_every_call(baseline, blind),
        calls=list(observations[-1].calls),
        by_layer=_by_layer([*failed, *passed]) if failed else {},
        notes=notes,
    )


def _may_be_chance(failed: list[Finding], passed: list[Finding], limit: float | None, calls: int) -> bool:
    """Whether a few values of a few calls fail narrowly, as they do where three runs underestimate their noise.

    What recurs in many calls, or brings most values near the limit, is no chance. More runs could only lose it.
    """
    if not (failed and limit and limit in LIMITS.values()):
        return False
    is_narrow = all(each.ratio is not None and each.ratio < CLOSE_CALL * limit for each in failed)
    is_rare = len({each.call for each in failed}) <= max(1, calls // 4)
    return is_narrow and is_rare and statistics.median(each.ratio or 0 for each in (*failed, *passed)) < limit / 2


def _kinds_to_blame(calls: dict[str, tuple[str, ...]], failed: list[Finding]) -> list[str]:
    """Of the first wrong call's kinds, those that best explain the rest. None if a usual call is wrong."""
    wrong = [calls.get(call, ()) for call in dict.fromkeys(finding.call for finding in failed)]
    if not all(wrong):
        return []
    right = calls.keys() - {finding.call for finding in failed}
    suspects = [kind for kind in wrong[0] if not any(kind in calls[call] for call in right)] or list(wrong[0])
    return [kind for kind in suspects if all(kind in each for each in wrong)] or suspects


def _blind_in_every_call(baseline: Baseline, blind: list[str]) -> list[str]:
    seeing = set(names_of(baseline.standards.keys() - blind))
    return [name for name in names_of(blind) if name not in seeing]


def _by_layer(findings: list[Finding]) -> dict[str, float | None]:
    """Hidden states where there are any, and else whatever is named for a numbered layer."""
    for pattern in _LAYERS:
        worst: dict[tuple[str, int], float] = {}
        for finding in findings:
            # A number that is wrong and has no ratio is NaN or infinite.
            ratio = math.inf if finding.ratio is None and finding.message.startswith("NaN") else finding.ratio
            if ratio is not None and (match := pattern.search(finding.value)):
                worst[match[1], int(match[2])] = max(ratio, worst.get((match[1], int(match[2])), 0))
        if worst:
            return {f"{stack} {layer}": ratio for (stack, layer), ratio in sorted(worst.items())}
    return {}


def _own_reason(observations: list[Observation]) -> str | None:
    return next((seen.inconclusive_reason for seen in observations if seen.inconclusive_reason), None)


def _worst(findings: list[Finding]) -> Finding | None:
    return max(findings, key=lambda finding: (finding.ratio or 0, finding.error or 0), default=None)


def _blindness(baseline: Baseline, blind: list[str], answered: bool) -> str | None:
    main = baseline.observation.main
    if main is None or not answered:
        is_unnamed = answered and baseline.standards
        return "the check names no main value" if is_unnamed else "the model returned no float values to compare"
    if main in blind:
        return f"the main output, {unkeyed(main)[0]}, is blind: zeros in its place would pass"
    if len(blind) * 2 > len(baseline.standards):
        count, names = len(baseline.standards), some_of(names_of(blind))
        return f"{len(blind)} of {count} values are blind, so zeros would pass: {names}"
    return None
