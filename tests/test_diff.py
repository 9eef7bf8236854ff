"""`shardparity diff`."""

import random

import pytest

MISMATCH = {"outcome": "mismatch", "wrong": ["logits"]}
SKIP = {"outcome": "unsupported", "message": "no policy"}


@pytest.mark.parametrize(
    ("old", "new", "line", "status"),
    [
        ({}, {}, "no regression", 0),
        ({}, MISMATCH, "new failure: M", 1),
        (None, MISMATCH, "new failure: M", 1),
        (MISMATCH, MISMATCH, "still failing: M", 0),
        (MISMATCH, {"outcome": "error"}, "new failure: M", 1),
        (MISMATCH, MISMATCH | {"wrong": ["logits", "loss"]}, "new failure: M", 1),
        ({}, MISMATCH | {"expected": True}, "(listed as known)", 1),
        (MISMATCH, {}, "fixed: M", 0),
        ({}, None, "vanished: M", 1),
        ({}, SKIP, "stopped running: M", 1),
        (MISMATCH, SKIP, "stopped running: M", 1),
        (None, {}, "no regression: 1 added", 0),
        ({"ratio": 0.3}, {"ratio": 2.4}, "no regression", 0),
        ({}, {"ratio": 6.0}, "ratio 1 to 6", 1),
        ({"limit": 3}, {"limit": 3, "ratio": 2.5}, "ratio 1 to 2.5", 1),
        (
            {"main_error": 1e-7, "main_noise": 1e-7},
            {"main_error": 1e-4, "main_noise": 1e-4},
            "noise 1e-07 to 0.0001, error",
            1,
        ),
    ],
)
def test_each_kind_of_change(shardparity, made_up_run, old, new, line, status):
    files = (
        made_up_run(day, {"Other": {}} | ({} if each is None else {"M": each})) for day, each in ((1, old), (2, new))
    )
    finished = shardparity("diff", *files)
    assert line in finished.out
    assert finished.status == status


def costs(seed, spread, factors=None, memory=None):
    chance = random.Random(seed)
    return {
        f"M{n}": {
            "cost": {
                "seconds": 4 * chance.lognormvariate(0, spread) * (factors or {}).get(n, 1),
                "peak_bytes": 2**28 * (memory or {}).get(n, 1),
            }
        }
        for n in range(40)
    }


@pytest.mark.parametrize(
    ("spread", "factors", "memory", "last_line"),
    [
        (0.05, None, None, "no regression"),
        (0.05, {3: 3}, None, "regression: 1 slower"),
        (0.4, {3: 3}, None, "no regression"),
        (0.05, dict.fromkeys(range(40), 2), None, "regression: 1 slower"),
        (0.05, None, {7: 2}, "regression: 1 more memory"),
    ],
)
def test_costs_are_judged_by_the_runs_own_spread(shardparity, made_up_run, spread, factors, memory, last_line):
    files = made_up_run(1, costs(1, spread)), made_up_run(2, costs(2, spread, factors, memory))
    assert shardparity("diff", *files).out.splitlines()[-1] == last_line


def test_the_environment_is_shown_beside_the_changes(shardparity, made_up_run):
    finished = shardparity("diff", made_up_run(1, {"M": {}}), made_up_run(2, {"M": {}}, torch="2.14.0", commit="abc"))
    assert finished.out.splitlines() == ["environment: torch: 2.13.0 to 2.14.0", "no regression"]
