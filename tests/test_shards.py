"""--shard and merge."""

import json
import subprocess
import sys

import pytest

from shardparity import Plan
from shardparity.cases.case import Case
from shardparity.cases.sharding import take_shard
from shardparity.cases.spec import ModelSpec, Task
from shardparity.config.settings import Settings
from shardparity.processes.leases import first_device, leasing

RUN = ["run", "--models", "GPT2Model,ViTModel,DistilBertModel,OPTModel,CTRLModel", "--checks", "forward"]


def cases(count):
    return [Case(ModelSpec(f"M{n}", "m", Task.BASE), Plan(pp=2), "forward", {}, Settings()) for n in range(count)]


def but_for_cost(document):
    return [
        {key: value for key, value in each.items() if key not in ("seconds", "cost")} for each in document["results"]
    ]


def test_four_shards_merged_equal_one_run_and_wrong_sets_are_refused(shardparity, folder):
    whole = shardparity(*RUN).document
    files = [f"{index}.json" for index in range(1, 5)]
    for index, file in enumerate(files, 1):
        assert shardparity(*RUN, "--shard", f"{index}/4", "--out", file).status == 0
    assert shardparity("merge", *reversed(files), "--out", "all.json").status == 0
    merged = json.loads((folder / "all.json").read_text())
    assert but_for_cost(merged) == but_for_cost(whole)
    assert (merged["environment"], merged["complete"], "shard" in merged) == (whole["environment"], True, False)

    def refusal(*names):
        finished = shardparity("merge", *names, "--out", "bad.json")
        assert (finished.status, (folder / "bad.json").exists()) == (2, False)
        return finished.err

    def changed(**fields):
        (folder / "changed.json").write_text(json.dumps(json.loads((folder / "4.json").read_text()) | fields))
        return "changed.json"

    assert "missing: 4/4" in refusal(*files[:3])
    assert "shard 2 is doubled" in refusal(*files, "2.json")
    assert "is no shard" in refusal("all.json")
    assert "has 0 of its 1 results" in refusal(*files[:3], changed(results=[]))
    assert "has the torch 1.0" in refusal(*files[:3], changed(environment=whole["environment"] | {"torch": "1.0"}))
    shardparity(*RUN, "--shard", "4/4", "--seed", 1, "--out", "seed.json")
    assert "another configuration" in refusal(*files[:3], "seed.json")
    assert "merge" in shardparity("report", "1.json", "--out", "page.html").err


@pytest.mark.parametrize(("total", "count"), [(4, 4), (50, 7), (101, 3)])
def test_shards_are_complete_and_even_in_any_order(total, count):
    def shares(every):
        return [sorted(case.id for case in take_shard(every, f"{n + 1}/{count}", {})[0]) for n in range(count)]

    found = shares(cases(total))
    assert sorted(name for share in found for name in share) == sorted(case.id for case in cases(total))
    assert max(map(len, found)) - min(map(len, found)) <= 1
    assert shares(cases(total)[::-1]) == found


def test_recorded_durations_balance_the_shards():
    every = cases(11)
    durations = {case.id: 1.0 for case in every[:5]} | {every[5].id: 10.0}
    assert take_shard(every, "1/2", durations)[0] == [every[5]]


@pytest.mark.parametrize(
    ("shard", "message"), [("0/4", "is no shard"), ("5/4", "is no shard"), ("1/9", "more than the 5")]
)
def test_a_wrong_shard_is_refused(shardparity, shard, message):
    finished = shardparity(*RUN, "--shard", shard)
    assert finished.status == 2
    assert message in finished.err


def test_xdist_workers_take_blocks_of_devices(monkeypatch):
    def firsts(ranks, devices):
        for worker in range(5):
            monkeypatch.setenv("PYTEST_XDIST_WORKER", f"gw{worker}")
            yield first_device(ranks, devices)

    assert list(firsts(2, 8)) == [0, 2, 4, 6, 0]
    assert list(firsts(4, 1)) == [0] * 5


def test_a_leased_device_keeps_another_process_waiting(folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    code = "from shardparity.processes.leases import leasing\nprint(flush=True)\nwith leasing({}, 2, 4): pass"
    with leasing(0, 2, 4):
        waiting, free = (
            subprocess.Popen([sys.executable, "-c", code.format(n)], stdout=subprocess.PIPE) for n in (0, 2)
        )
        waiting.stdout.readline()
        assert free.wait(60) == 0
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(0.5)
    assert waiting.wait(60) == 0
