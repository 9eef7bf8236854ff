"""What really ran, whatever the script was asked for."""

from collections.abc import Iterable
from itertools import pairwise

from .job import Job
from .records import FSDP_ASKED, Call


def facts(job: Job) -> dict[str, str]:
    ranks, replicas, step = len(job.records), len(job.replicas), job.steps[-1]
    wrappers = ", ".join(job.wrappers) or "none"
    if FSDP_ASKED in job.remarks and "FSDP" not in wrappers:
        wrappers += " (FSDP was asked for, and is not in use)"
    batches = [sum(_rows(each.calls(own).values()) for own in each.passes) for each in job.steps]
    return {
        "model": job.records[0].model or "unknown",
        "wrappers": wrappers,
        "replicas": "unknown" if job.is_split_by_hand else f"{replicas}, on {ranks} rank{'s' * (ranks > 1)}",
        "global batch": f"{_span(batches)} rows, in {_span(each.accumulation for each in job.steps)} backward "
        f"pass{'es' * (step.accumulation > 1)} per replica",
        "precision": _precision(job),
        "optimizer": ", ".join(dict.fromkeys(each.updates[0].optimizer for each in job.steps)),
        "scheduler steps per update": _scheduler_steps(job),
    }


def _rows(calls: Iterable[Call]) -> int:
    """Several calls of one module add up. Other modules get the same rows."""
    by_module: dict[str, int] = {}
    for call in calls:
        by_module[call.module] = by_module.get(call.module, 0) + call.rows
    return next(iter(by_module.values()), 0)


def _span(numbers: Iterable[int]) -> str:
    low, *_, high = sorted([*numbers] * 2)
    return str(low) if low == high else f"{low} to {high}"


def _precision(job: Job) -> str:
    def name(dtype: object) -> str:
        return str(dtype).removeprefix("torch.")

    pieces = job.records[0].weights.get(0, job.records[0].start).values()
    words = [", ".join(sorted({name(each.sample.dtype) for each in pieces if each.sample.is_floating_point()}))]
    precisions = [call.precision for call in job.calls()]
    words += sorted({f"cast to {name(each.cast)}" for each in precisions if each.cast})
    words += sorted({f"{name(each.autocast)} autocast" for each in precisions if each.autocast})
    words += ["a scaled loss"] * any(each.scale != 1 for each in job.records[0].passes)
    return ", ".join(words)


def _scheduler_steps(job: Job) -> str:
    counts = list({each.number: each.updates[0].scheduler_steps for each in job.steps}.values())
    known = [count for count in counts if count is not None]
    if len(known) < 2:
        return "unknown after one step" if known else "no scheduler"
    return _span(later - earlier for earlier, later in pairwise(known))
