"""A run that is stopped, resumed, short of disk, or not alone on its machine."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from shardparity import UsageError
from shardparity.core.claiming import claiming
from shardparity.core.run import Run

MODELS = "BertForMaskedLM,BertForPreTraining,BertModel"
RUN = ("run", "--models", MODELS, "--tp", "2", "--checks", "forward")


def until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def start(folder, project_root, tmp_path_factory):
    """Starts Python in a process group of its own, as a shell does. `start.temporary` is its TMPDIR."""

    def run(*words):
        own = {"TMPDIR": str(run.temporary), "TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled")}
        environment = os.environ | own | {"PYTHONPATH": str(project_root / "tests" / "subjects")}
        call, pipe = [sys.executable, "-m", *map(str, words)], subprocess.PIPE
        return subprocess.Popen(call, stdout=pipe, stderr=pipe, text=True, env=environment, start_new_session=True)

    run.temporary = tmp_path_factory.mktemp("t")
    return run


def stop_while_hanging(main, stop, folder, temporary):
    assert until((folder / "hanging").exists, 120)
    children = psutil.Process(main.pid).children(recursive=True)
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if stop == signal.SIGINT else os.kill)(main.pid, stop)
    out, err = main.communicate(timeout=20)
    assert (main.returncode != 0, "Traceback" in err) == (True, False)
    # With every process, its ports have gone.
    assert until(lambda: all(map(is_gone, children)) and not list(temporary.iterdir()), 10)
    (folder / "behave").touch()
    return out


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_its_results_and_nothing_else_and_is_resumed(start, shardparity, folder, stop):
    call = (*RUN, "--parallelizer", "unruly:clinging", "--out", "cut.json")
    out = stop_while_hanging(start("shardparity", *call), stop, folder, start.temporary)
    assert ("--resume" in out) == (stop != signal.SIGKILL)
    before = Run.read(folder / "cut.json")
    assert (before.complete, [result.outcome for result in before.results]) == (False, ["pass", "pass"])

    resumed = shardparity(*call, "--resume", varied=True)
    after = Run.read(folder / "cut.json")
    assert (resumed.status, after.complete, after.results[:2]) == (0, True, before.results)
    assert [result.model for result in after.results] == MODELS.split(",")
    assert ("[3/3]" in resumed.out, "[2/3]" in resumed.out) == (True, False)
    assert not list(folder.glob(".*.tmp"))


@pytest.mark.slow
def test_pytest_is_resumed_under_xdist(start, folder, project_root):
    flags = [
        f"--parity-{flag}" for flag in (f"models={MODELS}", "tp=2", "checks=forward", "parallelizer=unruly:clinging")
    ]
    call = ("pytest", project_root / "suites", "-p", "no:cacheprovider", *flags)
    stop_while_hanging(start(*call), signal.SIGTERM, folder, start.temporary)
    (path,) = (folder / "reports").iterdir()
    before = Run.read(path).results
    again = start(*call, "--parity-resume", "-n", 2)
    assert ("3 passed" in again.communicate(timeout=300)[0], again.returncode) == (True, 0)
    after = Run.read(path)
    assert (after.complete, after.results[:2], len(after.results)) == (True, before, 3)


def test_only_the_same_run_is_resumed(shardparity, folder):
    call = ("check", "BertModel", "--checks", "forward", "--resume", "--out", "first.json")
    assert shardparity(*call).status == 0
    kept = (folder / "first.json").read_bytes()
    assert (shardparity(*call).status, (folder / "first.json").read_bytes()) == (0, kept)
    for more, words in ((["--seed", 1], "other cases"), (["--strict"], "other cases, settings")):
        refused = shardparity(*call, *more)
        assert (refused.status, words in refused.err, (folder / "first.json").read_bytes()) == (2, True, kept)

    document = json.loads(kept)
    document["environment"]["torch"] = "2.11.0"
    (folder / "first.json").write_text(json.dumps(document))
    assert "has the torch 2.11.0" in shardparity(*call).err
    (folder / "first.json").write_bytes(kept[:900])
    assert "truncated" in shardparity(*call).err


@pytest.mark.parametrize("edited", ["mine.py", "known.toml"])
def test_no_result_is_kept_across_a_change_of_code_or_expectations(shardparity, folder, edited):
    (folder / "mine.py").write_text("from splits import rows as split\n")
    (folder / "known.toml").write_text("")
    call = ("check", "BertModel", "--tp", 2, "--checks", "forward", "--parallelizer", "mine:split", "--resume")
    call += ("--expectations", "known.toml", "--out", "first.json")
    assert shardparity(*call).status == 0
    assert "1 results are kept, and 0 are to come" in shardparity(*call).out
    entry = 'expect = [{case = "*", outcome = "error", reason = "new"}]'
    (folder / edited).write_text("from splits import bias_twice as split" if edited == "mine.py" else entry)
    assert "other cases, settings or code" in shardparity(*call).err


def test_only_what_failed_is_run_again(shardparity, folder):
    call = (*RUN, "--parallelizer", "unruly:wrong_until_mended")
    assert shardparity(*call, "--out", "reports/run-1.json").status == 1
    (folder / "behave").touch()
    again = shardparity(*call, "--failed-in", "reports")
    assert (again.status, again.result["model"], "only the 1 of 3" in again.out) == (0, "BertModel", True)
    for more, words in (
        (["--failed-in", "run.json", "--out", "b.json"], "cannot read"),
        (["--failed-in", "reports", "--seed", 1], "not as a case of this call"),
        (["--failed-in", "reports", "--out", "reports/run-1.json"], "would lose its passes"),
    ):
        assert words in shardparity(*call, *more).err


def test_two_runs_share_a_machine_and_a_folder(start, folder):
    runs = [start("shardparity", "check", "BertModel", "--checks", "forward", "--seed", seed) for seed in (1, 2)]
    assert [(run.communicate(timeout=300)[1], run.returncode) for run in runs] == [("", 0)] * 2
    assert sorted(Run.read(path).results[0].seed for path in (folder / "reports").iterdir()) == [1, 2]
    assert until(lambda: not list(start.temporary.iterdir()), 10)


def test_two_runs_do_not_share_a_run_file(shardparity):
    with claiming(Path("run.json")):
        assert "another run is writing" in shardparity("check", "BertModel").err


@pytest.fixture
def small_disk(folder, program):
    disk = folder / "disk"
    disk.mkdir()
    if subprocess.run([program("mount"), "-t", "tmpfs", "-o", "size=300k", "tmpfs", disk], check=False).returncode:
        (pytest.fail if os.environ.get("SHARDPARITY_ALL_PROGRAMS") else pytest.skip)("mounting needs root")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def test_a_full_disk_is_named_and_the_run_file_stays_whole(small_disk, made_up_run):
    run = Run.read(made_up_run(1, {"a": {}}))
    run.path = small_disk / "run.json"
    run.save(complete=False)
    with pytest.raises(UsageError, match="the disk is full"):
        run.add(run.results[0].model_copy(update={"details": "x" * 400_000}))
        run.save(complete=True)
    assert (len(Run.read(run.path).results), list(small_disk.iterdir())) == (1, [run.path])


def test_a_full_temporary_folder_is_blamed_on_no_model(shardparity, small_disk, monkeypatch):
    shardparity("doctor")
    monkeypatch.setattr("tempfile.tempdir", str(small_disk))
    run = shardparity("check", "BertModel", "--checks", "checkpoint")
    assert (run.status, f"the disk that holds {small_disk} is full" in run.err) == (2, True)
