"""`forward` on the core classes, against fresh ranks for each case: `fresh_ranks.py usual|all [EVERY]`.

The plans are pp 2 and tp 2. Both sides make the usual calls alone, or all calls. EVERY takes one class in so many.
"""

import contextlib
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch.multiprocessing import ProcessExitedException, spawn

from shardparity.cases.case import Case
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.run.session import Session

PLANS = (Plan(pp=2), Plan(tp=2))
# Odd, so that the sample has both plans. All the cases would take more than an hour.
SAMPLED = 45


def usual_test(rank: int, case: Case, folder: str) -> None:
    """Each rank makes the check's calls on the unsplit model and on the split one, and compares with `allclose`."""
    from dataclasses import replace

    from shardparity import compat
    from shardparity.workers.rank import RankWorker
    from shardparity.workers.reference import ReferenceWorker

    os.environ["SHARDPARITY_WORKER"] = str(rank)
    compat.quieten()
    torch.set_num_threads(1)
    # With a tolerance, the unsplit model runs once, and no noise is measured.
    case = replace(case, settings=case.settings.model_copy(update={"atol": 1e-3}))
    reference, worker = ReferenceWorker(), RankWorker()
    worker.connect(Path(folder), 2, "cpu")
    worker.load(case.settings, {}, False)
    worker.prepare(case, reference.run_unsplit(case))
    reports = [worker.observe(case, Path(folder))] * 2
    torch.distributed.all_gather_object(reports, reports[0])
    if not rank:
        reference.verdict(case, reports)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    Path(folder, f"ended-{rank}").touch()


def seconds_on_fresh_ranks(case: Case) -> float:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        # gloo's threads sometimes abort a process as Python shuts down.
        with contextlib.suppress(ProcessExitedException):
            spawn(usual_test, (case, folder), nprocs=2)
        assert len(list(Path(folder).glob("ended-*"))) == 2, case.id
    return time.monotonic() - began


def main(calls: str, every: str = "1") -> None:
    began, outcomes, sample = time.monotonic(), Counter[str](), list[float]()
    with Session(Settings()) as session:
        core = [spec.class_name for family in session.families((), core_only=True) for spec in family][:: int(every)]
    skipped = {"usual": ("varied",), "all": ()}[calls]
    with Session(Settings(models=core, profile="full", checks=("forward",), skip_calls=skipped)) as session:
        session.look_ahead(cases := [case for case in session.select().cases if case.plan in PLANS])
        for number, case in enumerate(cases):
            outcomes[str(session.run(case).outcome)] += 1
            # In turn, so that a machine whose speed drifts slows both sides alike.
            if number % SAMPLED == 0:
                sample.append(seconds_on_fresh_ranks(case))
    assert outcomes.keys() == {"pass"}, outcomes
    ours = len(cases) / (time.monotonic() - began - sum(sample)) * 60
    fresh = len(sample) / sum(sample) * 60
    print(f"the suite, with its start: {ours:.1f} cases a minute, {dict(outcomes)}")
    print(f"fresh ranks: {fresh:.1f} cases a minute, over {len(sample)} of them")
    print(f"ratio: {ours / fresh:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
