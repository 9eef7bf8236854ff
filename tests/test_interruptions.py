"""A run that is stopped, resumed, short of disk, or not alone on its machine."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from shardparity import UsageError
from shardparity.config.settings import Settings
from shardparity.results.recording import recorded
from shardparity.results.resume import Opening
from shardparity.results.run_file import Run
from shardparity.system.file_locks import claiming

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
        # A background job would pass on that it ignores Ctrl-C.
        call = ["env", "--default-signal=INT", *call]
        return subprocess.Popen(call, stdout=pipe, stderr=pipe, text=True, env=environment, start_new_session=True)

    run.temporary = tmp_path_factory.mktemp("t")
    return run


def stop_while_hanging(main, stop, folder, temporary, monkeypatch):
    assert until(lambda: any(folder.glob("hanging-*")), 120)
    children = psutil.Process(main.pid).children(recursive=True)
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if stop == signal.SIGINT else os.kill)(main.pid, stop)
    out, err = main.communicate(timeout=20)
    assert (main.returncode != 0, "Traceback" in err) == (True, False)
    # With every process, its ports have gone.
    assert until(lambda: all(map(is_gone, children)) and not list(temporary.iterdir()), 10)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    return out


@pytest.mark.parametrize(
    "stop",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL],
    ids=lambda stop: stop.name,
)
def test_a_stopped_run_leaves_its_results_and_nothing_else_and_is_resumed(
    start, shardparity, folder, monkeypatch, stop
):
    call = (*RUN, "--parallelizer", "unruly:clinging", "--out", "cut.json")
    out = stop_while_hanging(start("shardparity", *call), stop, folder, start.temporary, monkeypatch)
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
def test_pytest_is_resumed_under_xdist(start, folder, project_root, monkeypatch):
    flags = [
        f"--parity-{flag}" for flag in (f"models={MODELS}", "tp=2", "checks=forward", "parallelizer=unruly:clinging")
    ]
    call = ("pytest", project_root / "suites", "-p", "no:cacheprovider", *flags)
    stop_while_hanging(start(*call), signal.SIGTERM, folder, start.temporary, monkeypatch)
    (path,) = (folder / "reports").iterdir()
    before = Run.read(path).results
    again = start(*call, "--parity-resume", "-n", 2)
    assert ("3 passed" in again.communicate(timeout=300)[0], again.returncode) == (True, 0)
    after = Run.read(path)
    assert (after.complete, after.results[:2], len(after.results)) == (True, before, 3)


@pytest.mark.parametrize("front", ["check", "selftest", "pytest"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_run_that_is_stopped_as_it_starts_leaves_no_old_pass(start, folder, project_root, made_up_run, front, stop):
    old = made_up_run(1, {"a": {}}).rename(folder / "run.json").read_bytes()
    call = {
        "check": ("shardparity", "check", "BertModel", "--out", "run.json"),
        "selftest": ("shardparity", "selftest", "--out", "run.json"),
        "pytest": ("pytest", project_root / "suites", "-p", "no:cacheprovider", "--parity-out=run.json"),
    }[front]
    main = start(*call)
    assert until(lambda: any("forkserver" in str(each.cmdline()) for each in psutil.Process(main.pid).children()), 60)
    os.killpg(main.pid, stop)
    assert "Traceback" not in main.communicate(timeout=60)[1]
    left = Run.read(folder / "run.json")
    assert (left.complete, left.results, (folder / "run.json.replaced").read_bytes()) == (False, [], old)


def test_the_results_before_stay_until_the_next_run_is_complete(shardparity, folder, made_up_run):
    path = made_up_run(1, {"a": {}}).rename(folder / "night.json")
    old = path.read_bytes()
    assert shardparity("check", "BertModle", "--out", path).status == 2
    assert (path.read_bytes(), list(folder.glob("*.replaced"))) == (old, [])
    for resume, count in ((True, 1), (False, 1), (False, 0), (False, 0)):
        with pytest.raises(KeyboardInterrupt), recorded(Settings(out=str(path), resume=resume)) as recording:
            recording.begin(Opening(environment={}, digest="another"))
            for result in Run.parse(old, path).results[:count]:
                recording.add(result)
            raise KeyboardInterrupt
    assert (folder / "night.json.replaced").read_bytes() == old
    assert [len(Run.read(each).results) for each in sorted(folder.glob("*.replaced.*"))] == [1, 1]
    sharded = ("--shard", "1/1", "--durations", path, "--out", path)
    assert shardparity("run", "--models", "BertModel", "--checks", "forward", *sharded).status == 0
    assert not list(folder.glob("*.replaced*"))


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


@pytest.mark.slow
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
