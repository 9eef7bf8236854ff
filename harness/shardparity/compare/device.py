"""A device that computes badly raises the noise with the error. So its unsplit run is judged by the CPU's noise too."""

from dataclasses import replace

from shardparity.compare.baseline import Baseline
from shardparity.compare.observation import Observation
from shardparity.compare.verdict import decide
from shardparity.config.call_kinds import unkeyed
from shardparity.results.result import Outcome, Verdict


def judge_device(on_cpu: Baseline, seen: Observation, device: str) -> Verdict:
    """Numbers alone are compared, since the rest of an output may name its device."""
    # Each kind of device has its own list of the operators that autocast narrows.
    apart = {call for call, kinds in seen.calls.items() if "autocast" in kinds}
    names = [name for name in on_cpu.standards if name in seen.values and unkeyed(name)[1] not in apart]
    wanted = replace(on_cpu.observation, values={name: on_cpu.observation.values[name] for name in names})
    own = replace(seen, values={name: seen.values[name] for name in names})
    verdict = decide([Baseline(wanted, on_cpu.standards)], [own])
    if verdict.outcome is not Outcome.MISMATCH:
        return verdict
    return verdict.model_copy(
        update={"message": f"without any split, {device} differs from the CPU: {verdict.message}"}
    )
