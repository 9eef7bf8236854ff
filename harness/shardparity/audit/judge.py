"""Judges the records, in the script's own environment. Each verdict is written as soon as it is known."""

import contextlib
import pickle
import platform
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from .exchange import STAGES, Exchange, Request
from .facts import facts
from .job import Job, Step
from .pieces import Store, UnjudgeableError
from .replay import Replay, turn_off_recomputation
from .stages import clipping, data, forward, gradients, objective, start, update
from .verdicts import ERROR, MISMATCH, NOTHING, SKIP, Judged

Report = Callable[[str, int, Callable[[], Judged]], None]
# These average over the replicas, so each pass's share is known without a replay.
_AVERAGING = ("DDP", "FSDP2", "DeepSpeed")


def main(folders: list[str]) -> None:
    """The first folder is this machine's."""
    turn_off_recomputation()
    exchange = Exchange(Path(folders[0]))
    records = [pickle.loads(path.read_bytes()) for folder in folders for path in Path(folder).glob("rank-*.pickle")]
    job = Job(
        sorted(records, key=lambda record: record.rank), Store(*(Exchange(Path(each)).tensors for each in folders))
    )
    verdicts: dict[str, list[Judged]] = {stage: [] for stage in STAGES}
    found = {"facts": facts(job), "environment": _environment(job), "updates": len(job.steps), "stages": verdicts}
    found["plan"] = {"dp": len(job.replicas), "tp": len(job.replicas[0])}
    found["dtype"] = str(job.steps[0].precision).removeprefix("torch.")

    def report(stage: str, step: int, judge: Callable[[], Judged]) -> None:
        try:
            judged = judge()
        except UnjudgeableError as error:
            judged = Judged(SKIP, str(error))
        except Exception as error:
            traceback.print_exc()
            judged = Judged(ERROR, f"the audit's own judging failed: {type(error).__name__}: {error}")
        judged.step = step
        verdicts[stage].append(judged)
        exchange.tell("verdicts", found)

    report("start", 0, partial(start.judge, job))
    report("data", 0, partial(data.judge, job))
    _stages_without_replay(job, report)
    for step in job.steps:
        _replayed_stages(step, exchange.request(), report)


def _stages_without_replay(job: Job, report: Report) -> None:
    """The plain optimizer's state is freed when this returns, which leaves the memory to the replay."""
    updates = update.Updates(job)
    for step in job.steps:
        report("clipping", step.number, partial(clipping.judge, step))
        report("update", step.number, partial(updates.judge, step))


def _replayed_stages(step: Step, request: Request, report: Report) -> None:
    replay, reduction, reason = None, None, ""
    try:
        replay = Replay(step, gradients.averaged(step), request)
        report("forward", step.number, partial(forward.judge, replay))
        reduction = gradients.judge(replay, lambda shares: Replay(step, shares, request))
    except UnjudgeableError as error:
        reason = str(error)
        if replay is None:
            report("forward", step.number, lambda: Judged(SKIP, reason))
    known = reduction or gradients.judge_without_replay(step, reason)
    report("gradients", step.number, lambda: known.judged)

    def weigh() -> Judged:
        judged = objective.judge(step, known.shares, known.slack, replay)
        is_averaged = len(step.job.replicas) == 1 or any(label.startswith(_AVERAGING) for label in step.job.wrappers)
        is_of_scale = judged.outcome != MISMATCH or judged.differences[0].value == "scale"
        if not (reduction or is_averaged) and is_of_scale and judged.outcome != NOTHING:
            return Judged(SKIP, f"how the script reduces its gradients is unknown, since {reason}")
        return judged

    report("objective", step.number, weigh)


def _environment(job: Job) -> dict[str, object]:
    device = next((call.precision.device for call in job.calls()), "cpu")
    name = device
    with contextlib.suppress(AttributeError):
        name = torch.get_device_module(device).get_device_name(0)
    where = {"platform": f"{platform.system()} {platform.machine()}", "device": device, "devices": [name]}
    return job.records[0].environment | where
