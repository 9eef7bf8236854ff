"""`shardparity qualify`."""

import io
import time

import psutil
import pytest
from rich.console import Console
from safetensors.torch import load_file, save_file

import odd_parts
from shardparity.config.settings import DTYPES
from shardparity.processes.pool import Pool
from shardparity.qualify import parts
from shardparity.qualify.collecting import collect, parts_left
from shardparity.qualify.summary import conclude
from shardparity.results.qualification import BAD_DEVICE, FaultRecord, Qualification, margins_of
from shardparity.results.run_file import Run
from shardparity.selftest.faults import planted_faults


def qualified(run, chosen, seconds=600):
    console = Console(file=io.StringIO(), width=200)
    collect(console, run, chosen, {}, 1, time.monotonic() + seconds)
    return conclude(console, run, parts_left(run.qualification, chosen)), console.file.getvalue()


def fault(name, verdict, ratio=None, **fields):
    return FaultRecord(name=name, dtype="float32", verdict=verdict, ratio=ratio, **fields)


def test_every_dtype_gets_the_whole_quick_profile_and_every_fault_that_does_not_hang():
    names = [part.name for part in parts.all_parts(None)]
    faults = [BAD_DEVICE, *(each.name for each in planted_faults() if not each.stops)]
    wanted = {f"fault {name} in {dtype}" for name in faults for dtype in DTYPES}
    wanted |= {f"fault {each.name} in float32" for each in planted_faults()}
    wanted |= {f"quick profile {shard} in {dtype}" for shard in ("1/2", "2/2") for dtype in DTYPES}
    assert sorted(names) == sorted({*wanted, "checkpoint distilbert/distilgpt2"})


@pytest.mark.slow
def test_right_splits_and_faults_give_the_room_for_a_limit(folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "empty"))
    (planted,) = planted_faults(["fp16-reduce"])
    chosen = [parts.QuickProfile("float32", "2/50"), parts.Planted("float32", planted), parts.BadDevice("float32")]
    Pool(["a worker before"]).close()
    status, printed = qualified(Run.start("run.json"), [*chosen, parts.Checkpoint(None)])
    time.sleep(0.5)
    Pool(["one after, from the same fork server"]).close()

    assert (status, "qualified, without checkpoint distilbert/distilgpt2" in printed) == (0, True), printed
    run = Run.read(folder / "run.json")
    splits, device = run.qualification.margins[:2]
    assert splits.worst_right.ratio == max(result.ratio or 0 for result in run.results)
    assert splits.worst_right.ratio < splits.limit < splits.smallest_fault.ratio
    assert (device.worst_right, device.smallest_fault.of) == (None, BAD_DEVICE)
    assert device.smallest_fault.ratio > device.limit
    assert run.complete


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_bad_device_that_passes_fails_the_machine(dtype):
    """A tolerance this wide lets anything pass."""
    (record,) = parts.BadDevice(dtype).run({"atol": 0.5}, frozenset())
    assert record.verdict == "missed"


@pytest.mark.parametrize("damage", ["no weights", "NaN"])
def test_a_default_checkpoint_that_cannot_be_checked_is_named_as_a_gap(save_tiny, damage):
    file = save_tiny("GPT2LMHeadModel", parts.DEFAULT_CHECKPOINT) / "model.safetensors"
    weights = {name: weight * float("nan") for name, weight in load_file(file).items()}
    save_file(weights, file) if damage == "NaN" else file.write_bytes(b"")
    assert {type(found) for found in parts.Checkpoint(None).run({}, frozenset())} == {parts.Skipped}


def test_a_part_that_cannot_run_fails_the_machine_and_the_others_go_on(folder):
    (folder / "go-on").touch()
    run = Run.start("run.json")
    status, printed = qualified(run, [odd_parts.Dying(), odd_parts.Raising(), odd_parts.Stalling()])
    assert (status, run.qualification.done) == (1, ["stalling"])
    assert "its process ended with the status 7" in printed
    assert "KeyError: 'lost'" in printed


def test_the_deadline_keeps_what_was_found_and_the_rest_can_follow(folder):
    status, printed = qualified(Run.start("run.json"), [odd_parts.Stalling()], seconds=8)
    run = Run.read(folder / "run.json")
    assert (status, run.complete, len(run.qualification.faults)) == (1, False, 1)
    assert "cut short, with 1 parts left" in printed
    assert not psutil.pid_exists(int((folder / "pid").read_text()))

    (folder / "go-on").touch()
    qualified(run, [odd_parts.Stalling()])
    assert (run.complete, len(run.qualification.faults)) == (True, 1)


def test_a_missed_fault_is_the_smallest_and_an_excused_one_is_not():
    faults = [fault("a", "caught", 50), fault("b", "missed", 4), fault("c", "excused", 1), fault("d", "caught")]
    splits, device = margins_of([], [*faults, fault(BAD_DEVICE, "missed", 2)], ["float32"])
    assert (splits.smallest_fault.of, device.smallest_fault.ratio) == ("b", 2)


@pytest.mark.parametrize(
    ("found", "status"),
    [
        (fault("a", "caught", is_named_rightly=True), 0),
        (fault("a", "excused"), 0),
        (fault("a", "caught", is_named_rightly=False), 1),
        *((fault("a", verdict), 1) for verdict in ("missed", "broken", "false alarm")),
    ],
)
def test_the_selftest_has_a_say_in_the_verdict(made_up_run, found, status):
    run = Run.read(made_up_run(1, {"A": {}}))
    run.qualification = Qualification(faults=[found])
    assert conclude(Console(file=io.StringIO()), run, []) == status


@pytest.mark.parametrize("words", [("--minutes", "0"), ("--jobs", "none"), ("--checkpoint", "")])
def test_bad_flags_are_refused_at_once(shardparity, words):
    done = shardparity("qualify", *words)
    assert (done.status, words[0][2:] in done.err) == (2, True)
