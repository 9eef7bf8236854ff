"""`forward` on the core classes at pp 2 and tp 2, against fresh ranks a case: python benchmarks/fresh_ranks.py"""

import tempfile
import time
from collections import Counter

from shardparity.cases.case import Case
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.run.session import Session

PLANS = (Plan(pp=2), Plan(tp=2))
# Odd, so that the sample has both plans. All the cases would take more than an hour.
EVERY = 45


def usual_test(rank: int, case: Case, folder: str) -> None:
    """One call and `allclose`, which is less than the suite checks."""
    import torch

    from shardparity import compat, pipelined_class
    from shardparity.catalog.build import build
    from shardparity.inputs.make import example_inputs

    compat.quieten()
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model = build(case.spec).model
    inputs, twin = example_inputs(model, rows=4), pipelined_class(type(model)).from_transformers(model, case.plan)
    with torch.no_grad():
        torch.allclose(model(**inputs)[0], twin.parallelize()(**inputs)[0], atol=1e-5)
    torch.distributed.destroy_process_group()


def seconds_on_fresh_ranks(case: Case) -> float:
    from torch.multiprocessing import spawn

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        spawn(usual_test, (case, folder), nprocs=2)
    return time.monotonic() - began


def main() -> None:
    began, outcomes, sample = time.monotonic(), Counter[str](), list[float]()
    with Session(Settings()) as session:
        core = [spec.class_name for family in session.families((), core_only=True) for spec in family]
    with Session(Settings(models=core, profile="full", checks=("forward",))) as session:
        session.look_ahead(cases := [case for case in session.select().cases if case.plan in PLANS])
        for number, case in enumerate(cases):
            outcomes[str(session.run(case).outcome)] += 1
            # In turn, so that a machine whose speed drifts slows both sides alike.
            if number % EVERY == 0:
                sample.append(seconds_on_fresh_ranks(case))
    assert outcomes.keys() == {"pass"}, outcomes
    ours = len(cases) / (time.monotonic() - began - sum(sample)) * 60
    fresh = len(sample) / sum(sample) * 60
    print(f"the suite, with its start: {ours:.1f} cases a minute, {dict(outcomes)}")
    print(f"fresh ranks: {fresh:.1f} cases a minute, over {len(sample)} of them")
    print(f"ratio: {ours / fresh:.1f}")


if __name__ == "__main__":
    main()
