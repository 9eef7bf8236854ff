"""From every rank's observation to one outcome."""

import re
from collections.abc import Callable

from shardparity.compare.baseline import Baseline
from shardparity.compare.differences import compare
from shardparity.compare.observation import Observation
from shardparity.core.errors import some_of
from shardparity.core.results import Diagnosis, Finding, Outcome, Verdict, kind_of

MAX_FINDINGS = 20
_LAYERS = (re.compile(r"(\w*hidden_states)\[(\d+)\]"), re.compile(r" of ([\w.]+?)\.(\d+)\."))


def judge(
    baselines: list[Baseline],
    observations: list[Observation],
    doubt: str | None,
    diagnose: Callable[[list[Finding]], Diagnosis] | None = None,
) -> Verdict:
    """Each rank has the baseline of its own rows. `doubt` says why the split is not evident, if it is not."""
    ranks = [compare(baselines[rank], seen, rank) for rank, seen in enumerate(observations) if not seen.absent]
    failed = [finding for rank in ranks for finding in rank.failed]
    passed = [finding for rank in ranks for finding in rank.passed]
    baseline = baselines[-1]
    main, blind = baseline.observation.main, list(dict.fromkeys(name for each in baselines for name in each.blind))

    notes = []
    if padded := list(dict.fromkeys(name for rank in ranks for name in rank.in_padding)):
        notes.append(f"differences at padded positions only, which do not count: {some_of(padded)}")

    if failed:
        # The main output first, since that is what users know the model by.
        failed.sort(key=lambda finding: finding.value != main)
        others = len({finding.value for finding in failed}) - 1
        outcome = Outcome.MISMATCH
        message = str(failed[0]) + (f" ({others} more value{'s' * (others > 1)} wrong)" if others else "")
    elif reason := doubt or _own_doubt(observations) or _blindness(baseline, blind, answered=bool(ranks)):
        outcome, message = Outcome.INCONCLUSIVE, reason
    else:
        outcome, message = Outcome.PASS, ""

    worst, of_main = _worst(failed or passed), _worst([each for each in (*failed, *passed) if each.value == main])
    return Verdict(
        outcome=outcome,
        message=message,
        ratio=worst.ratio if worst else None,
        error=worst.error if worst else None,
        noise=worst.noise if worst else None,
        main_error=of_main.error if of_main else None,
        main_noise=of_main.noise if of_main else None,
        limit=next((standard.limit for standard in baseline.standards.values()), None),
        values=sum(not observations[-1].waives(name) for name in baseline.observation.values),
        findings=failed[:MAX_FINDINGS],
        wrong=list(dict.fromkeys(kind_of(finding.value) for finding in failed)),
        diagnosis=diagnose(failed) if diagnose and failed else None,
        blind=blind,
        by_layer=_by_layer([*failed, *passed]) if failed else {},
        notes=notes,
    )


def _by_layer(findings: list[Finding]) -> dict[str, float | None]:
    """Hidden states where there are any, and else whatever is named for a numbered layer."""
    for pattern in _LAYERS:
        worst: dict[tuple[str, int], float] = {}
        for finding in findings:
            if finding.ratio is not None and (match := pattern.search(finding.value)):
                worst[match[1], int(match[2])] = max(finding.ratio, worst.get((match[1], int(match[2])), 0))
        if worst:
            return {f"{stack} {layer}": ratio for (stack, layer), ratio in sorted(worst.items())}
    return {}


def _own_doubt(observations: list[Observation]) -> str | None:
    return next((seen.doubt for seen in observations if seen.doubt), None)


def _worst(findings: list[Finding]) -> Finding | None:
    return max(findings, key=lambda finding: (finding.ratio or 0, finding.error or 0), default=None)


def _blindness(baseline: Baseline, blind: list[str], answered: bool) -> str | None:
    main = baseline.observation.main
    if main is None or not answered:
        return "the model returned no float values to compare"
    if main in blind:
        return f"the main output, {main}, is blind: zeros in its place would pass"
    if len(blind) * 2 > len(baseline.standards):
        return f"{len(blind)} of {len(baseline.standards)} values are blind, so zeros would pass: {some_of(blind)}"
    return None
