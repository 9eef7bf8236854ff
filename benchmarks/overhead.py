"""The suite's CPU time for all checks, against its model computations alone: python benchmarks/overhead.py [EVERY]

One class of each core family, or of every EVERY-th, takes pp 2, tp 2 and fsdp 2 in turn.
"""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from unittest import mock

import psutil
import torch

from shardparity import compat
from shardparity.cases.case import Case
from shardparity.compare.baseline import runs_of
from shardparity.config.settings import Settings
from shardparity.run.matrix import QUICK_PLANS, representatives
from shardparity.run.session import Session
from shardparity.subjects.plain_trainer import PlainTrainer
from shardparity.workers.checks import check_module
from shardparity.workers.reference_runs import Reference


def cpu_seconds() -> float:
    """Of this process and of all that it started, living or not."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))


def alone(case: Case, reference: Reference) -> float:
    """The unsplit model's calls, backward passes and optimizer steps: in the suite's runs, and one for the twin's.

    Copying it, reading its values, saving and loading are the suite's work, and are not timed.
    """
    trains, seconds = case.traits.trains, 0.0

    @contextlib.contextmanager
    def timed() -> Iterator[None]:
        nonlocal seconds
        began = time.process_time()
        yield
        seconds += time.process_time() - began

    made = reference.runs(case)
    # `roundtrip` is exact, and `checkpoint` has its noise from `training`'s runs, which count once.
    runs = runs_of(torch.float32, torch.float64)[: 1 if case.check in ("roundtrip", "checkpoint") else None]
    for replica in range(1 if trains else case.plan.replicas):
        for run in (*runs, (torch.float32, None)):
            subject = reference.subject(case, made, replica, None, *run)
            subject.arithmetic, subject.calls.varied = timed, [] if replica else made.calls_of_run(run[1])
            with mock.patch.object(PlainTrainer, "update", timed()(PlainTrainer.update)):
                check_module(case.check).observe(subject)
    return seconds


def main(every: int = 1) -> None:
    compat.quieten()
    torch.set_num_threads(1)
    suite, bare, outcomes = Counter[str](), Counter[str](), Counter[str]()
    with Session(Settings(profile="full")) as session:
        core = [spec for family in session.families((), core_only=True) for spec in family]
        cases = session.select().cases
        for spec, plan in zip(representatives(core, 1)[::every], cycle(QUICK_PLANS), strict=False):
            own = [case for case in cases if (case.spec, case.plan) == (spec, plan)]
            reference = Reference(own[0])
            for case in own:
                before = cpu_seconds()
                result = session.run(case)
                outcomes[str(result.outcome)] += 1
                if not result.expected:
                    print(f"{case.id}: {result.message}")
                spent = Counter(dict.fromkeys((case.check, str(plan), "all"), cpu_seconds() - before))
                suite += spent
                bare += Counter(dict.fromkeys(spent, alone(case, reference)))
    for name in sorted(suite, key=lambda name: (name == "all", name[-1].isdigit())):
        print(f"{name:10} {suite[name]:6.1f} s against {bare[name]:6.1f} s: {suite[name] / bare[name]:.2f}")
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
