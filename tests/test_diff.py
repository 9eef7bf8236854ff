"""`shardparity diff`."""

import json
import random

import pytest

MISMATCH = {"outcome": "mismatch", "wrong": ["logits"]}
IN_ONE_ROW = MISMATCH | {"findings": [{"value": "logits", "call": "one row", "rank": 0, "message": "differs"}]}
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
        (MISMATCH, {"skip_calls": ["cache"]}, "passes without the calls cache", 1),
        (IN_ONE_ROW, {"skip_calls": ["cache"], "calls": ["one row"]}, "fixed: M", 0),
        (MISMATCH, {"expected": False, "message": "remove the case"}, "was mismatch; remove the case", 0),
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


@pytest.mark.parametrize("results", [{}, {"M": SKIP}])
def test_a_run_with_no_verdict_is_no_good_news(shardparity, made_up_run, results):
    finished = shardparity("diff", made_up_run(1, results), made_up_run(2, results))
    assert (finished.status, finished.out.splitlines()[-1]) == (1, "regression: 1 run with no verdict")


def test_a_failure_that_the_earlier_run_did_not_reach_is_not_called_new(shardparity, made_up_run):
    cut = made_up_run(1, {"Other": {}})
    cut.write_text(json.dumps(json.loads(cut.read_text()) | {"complete": False}))
    finished = shardparity("diff", cut, made_up_run(2, {"Other": {}, "M": MISMATCH}))
    assert (finished.status, finished.out.splitlines()[-1]) == (1, "regression: 1 failing, with no earlier result")


def nightly_verdicts(shardparity, runs):
    outputs = (shardparity("nightly", "--history", "runs", "--from", run).out for run in runs)
    return [each.splitlines()[-2].removeprefix("the first run on cpu; ") for each in outputs]


@pytest.mark.parametrize("gap", [{}, {"M": SKIP}], ids=["absent", "skipped"])
@pytest.mark.parametrize(("end", "verdict"), [(MISMATCH, "still failing"), ({}, "fixed")])
def test_a_failure_is_remembered_until_it_passes(shardparity, made_up_run, gap, end, verdict):
    nights = [{"M": MISMATCH}, gap, gap, {"M": end}]
    verdicts = nightly_verdicts(shardparity, (made_up_run(day, {"A": {}} | n) for day, n in enumerate(nights, 1)))
    assert verdicts[1].startswith("regression")
    assert verdicts[2:] == ["no regression: 1 last seen failing", f"no regression: 1 {verdict}"]


@pytest.mark.parametrize(
    ("figures", "is_upgraded", "creeps"),
    [
        (["ratio"], True, True),
        (["ratio"], False, True),
        (["main_error", "main_noise"], False, True),
        (["main_error", "main_noise"], True, False),
    ],
)
def test_slow_creep_is_announced_once(shardparity, made_up_run, figures, is_upgraded, creeps):
    nights = {day: {"M": dict.fromkeys(figures, 0.9 * day + 0.1)} for day in range(1, 7)}
    runs = (made_up_run(day, night, transformers=f"5.{day * is_upgraded}") for day, night in nights.items())
    later = ["regression: 1 creeping up", *["no regression: 1 still high"] * 2] if creeps else ["no regression"] * 3
    assert nightly_verdicts(shardparity, runs) == ["no regression"] * 3 + later


def test_an_audit_does_not_displace_the_suite(shardparity, folder, made_up_run):
    audit = {"audit:train.py/data": {"source": "audit", "location": "train.py"}}
    runs = [made_up_run(1, {"M": {}}), made_up_run(2, audit), made_up_run(3, {"M": {}}), made_up_run(4, audit)]
    assert [shardparity("nightly", "--history", "runs", "--from", run).status for run in runs] == [0] * 4
    shardparity("report", *runs, "--out", "page.md")
    assert (folder / "page.md").read_text().count("UTC, no regression.") == 2


def test_a_run_from_the_future_does_not_hide_tonights(shardparity, folder, made_up_run):
    late = made_up_run(1, {"M": {}})
    late.write_text(json.dumps(json.loads(late.read_text()) | {"started": "2999-01-01T00:00:00+00:00"}))
    for run in (late, tonight := made_up_run(2, {"M": MISMATCH})):
        finished = shardparity("nightly", "--history", "runs", "--from", run, "--report", "page.md")
    assert ("dated in the future" in finished.out, "1 new failure" in (folder / "page.md").read_text()) == (True, True)
    shardparity("report", late, tonight, "--out", "page.md")
    assert "in the future" in (folder / "page.md").read_text()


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
