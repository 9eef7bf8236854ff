"""How an audit starts and stops a script, and what becomes of its results."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from audits import SCRIPTS, STAGES, first_fault, loop, not_passed, stack
from shardparity import ParityWarning, assert_audit
from shardparity.config.audit import Audit

# Each shard of the test's model is small enough to be kept whole, so `update` is still judged.
NO_REPLAY = dict.fromkeys(("forward", "gradients"), "unsupported")


@pytest.fixture
def audit(shardparity, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda command, *flags: shardparity("audit", "--out", "run.json", *flags, "--", *command)


def left_running(folder):
    others = (each for each in psutil.process_iter(["cwd", "cmdline", "status"]) if each.info["status"] != "zombie")
    return [each for each in others if each.info["cwd"] == str(folder) and "loop.py" in str(each.info["cmdline"])]


def test_recording_changes_no_loss_and_what_ran_is_told(audit, folder):
    command = loop("ddp dropout autocast eager-scheduler log")
    finished = audit(command)
    recorded = (folder / "losses-1.txt").read_text().split()
    (folder / "losses-1.txt").unlink()
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    assert (len(recorded), recorded) == (6, (folder / "losses-1.txt").read_text().split()[:6])
    assert (finished.status, not_passed(finished.results), left_running(folder)) == (0, {}, [])
    assert finished.results[0]["ran"] == {
        "model": "Model",
        "wrappers": "DDP",
        "replicas": "2, on 2 ranks",
        "global batch": "8 rows, in 2 backward passes per replica",
        "precision": "float32, bfloat16 autocast",
        "optimizer": "AdamW",
        "scheduler steps per update": "2",
    }


@pytest.mark.slow
def test_results_serve_expectations_diff_and_report(audit, shardparity, folder):
    command = loop("plain mean-of-means", ranks=1)
    failed = audit(command, "--steps", 1)
    assert (failed.status, first_fault(failed.results)[0]) == (1, "objective")
    (weights,) = failed.results[3]["steps"][0]["label_weights"]
    assert f"weighs {max(weights) / min(weights):.3g} times" in failed.out
    (folder / "run.json").rename("failed.json")
    assert shardparity("expect", "failed.json", "--expectations", "known.toml").status == 0
    with pytest.warns(ParityWarning, match="skipped"):
        assert_audit(command, steps=1, expectations=folder / "known.toml")
    with pytest.raises(AssertionError, match="mean of means"):
        assert_audit(command, steps=1)
    assert "audit:loop.py/objective" in (folder / "known.toml").read_text()
    assert "still failing" in shardparity("diff", "failed.json", "failed.json").out
    shardparity("report", "failed.json", "--out", "page.html")
    assert "mean of means" in (folder / "page.html").read_text()


def test_a_checkpoint_is_neither_overwritten_nor_made(audit, folder):
    (folder / "model.pt").write_bytes(b"a month of training")
    finished = audit(loop("plain save", ranks=1))
    assert (finished.status, (folder / "model.pt").read_bytes()) == (0, b"a month of training")
    assert "stopped after 1 of 3 steps, since it was about to overwrite" in finished.out


@pytest.mark.slow
def test_the_trainer_saves_no_checkpoint(audit, folder):
    finished = audit(stack("trainer save"))
    assert (finished.status, "stopped after 1 of 3 steps" in finished.out) == (0, True), finished.out
    assert [path for path in (folder / "output").rglob("*") if path.suffix in (".safetensors", ".pt", ".bin")] == []


def test_a_temporary_file_beside_a_checkpoint_stops_nothing(audit, folder):
    (folder / "other.pt").write_bytes(b"weights")
    script = "import sys, tempfile, torch; tempfile.NamedTemporaryFile(dir='.').close(); sys.exit(7)"
    assert "status 7" in audit([sys.executable, "-c", script]).out


def test_old_output_is_not_cleared_away(audit, folder):
    (folder / "output").mkdir()
    (folder / "output/last.ckpt").write_bytes(b"weights")
    finished = audit([sys.executable, "-c", "import shutil, torch; shutil.rmtree('output')"])
    assert (finished.status, (folder / "output/last.ckpt").exists()) == (1, True)
    assert "send its output elsewhere" in finished.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "outcome", "said"),
    [("crash", "error", "ValueError: the data ran out"), ("hang", "timeout", "in recv")],
)
def test_a_rank_that_crashes_or_hangs_gets_a_result_and_leaves_no_process(audit, folder, word, outcome, said):
    finished = audit(loop(f"ddp {word}"), "--timeout", 40)
    assert (finished.status, finished.outcomes, left_running(folder)) == (1, [outcome] * len(STAGES), [])
    assert said in finished.out


@pytest.mark.parametrize(
    ("words", "outcome", "said"),
    [
        (["-c", "pass"], "error", "ended with no step"),
        (["-c", "1 / 0"], "error", "status 1: ZeroDivisionError"),
        (["-c", "import time; time.sleep(600)"], "timeout", "no optimizer step in 2 s"),
    ],
)
def test_a_script_that_takes_no_step(audit, words, outcome, said):
    finished = audit([sys.executable, *words], *["--timeout", 2] * (outcome == "timeout"))
    assert (finished.status, finished.outcomes, said in finished.out) == (1, [outcome] * len(STAGES), True)


def test_a_script_that_escapes_the_recorder_is_stopped(audit, folder):
    finished = audit([sys.executable, "-I", *loop("plain save", ranks=1)[1:]])
    assert (finished.status, "without the recorder" in finished.out) == (1, True)
    assert not (folder / "model.pt").exists()


def test_a_wrong_call_leaves_the_run_file_as_it_was(shardparity, made_up_run):
    before = (path := made_up_run(1, {"a": {}})).read_bytes()
    for words, said in ((["--", "no-such-program"], "cannot run"), (["--steps", 0, "--", "true"], "--steps"), ([], "")):
        finished = shardparity("audit", "--out", path, *words)
        assert (finished.status, said in finished.err, path.read_bytes()) == (2, True, before)


def test_the_scripts_own_sitecustomize_still_runs(audit, folder, monkeypatch):
    (folder / "sitecustomize.py").write_text("import sys; sys.exit_with = 7")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    assert "status 7" in audit([sys.executable, "-c", "import sys; sys.exit(sys.exit_with)"]).out


@pytest.mark.parametrize("words", [["--hf_token", "hunter22"], ["--api-key=hunter22"], ["https://a:hunter22@b/c"]])
def test_a_secret_on_the_command_line_reaches_no_run_file(audit, folder, words):
    audit([sys.executable, "-c", "import sys; sys.exit(str(sys.argv))", *words])
    assert "hunter22" not in (folder / "run.json").read_text()


def test_an_audit_is_named_after_its_script():
    commands = ["torchrun --nproc-per-node 2 a/train.py", "python -m torch.distributed.run -m own.train", "trl sft"]
    assert [Audit(command=each.split()).label for each in commands] == ["train.py", "own.train", "trl"]


@pytest.mark.slow
def test_a_model_that_is_too_large_to_replay_gets_the_other_stages(audit):
    right, wrong = (audit(loop(words), "--memory", 1e-6) for words in ("fsdp", "ddp no-sync"))
    assert (right.status, not_passed(right.results), "there will be no replay" in right.out) == (0, NO_REPLAY, True)
    assert first_fault(wrong.results)[0] == "gradients"


@pytest.mark.slow
def test_a_step_of_which_only_a_sample_is_kept_does_not_pass(audit):
    unseen, seen = (audit(loop(words), "--memory", 1e-6) for words in ("ddp element-in-step", "ddp new-optimizer"))
    assert (not_passed(unseen.results)["update"], first_fault(seen.results)[0]) == ("unsupported", "update")


@pytest.mark.slow
def test_fsdp_that_became_ddp_is_called_so(audit, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert "wrappers: DDP (FSDP was asked for, and is not in use)" in audit(stack("accelerate equal-counts")).out


@pytest.mark.slow
def test_a_killed_audit_leaves_no_process(folder):
    call = [sys.executable, "-m", "shardparity", "audit", "--", *loop("ddp hang log")]
    main = subprocess.Popen(call, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    while not (folder / "losses-1.txt").exists() and main.poll() is None:
        time.sleep(0.1)
    main.kill()
    main.wait()
    psutil.wait_procs(left_running(folder), 20)
    assert left_running(folder) == []


@pytest.mark.slow
def test_two_machines_share_a_folder(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def machine(node):
        launch = ["--nnodes", "2", "--node-rank", str(node), "--master-addr", "127.0.0.1", "--master-port", str(port)]
        command = [sys.executable, "-m", "torch.distributed.run", *launch, SCRIPTS / "loop.py", "fsdp"]
        call = [sys.executable, "-m", "shardparity", "audit", "--folder", "shared", "--out", f"{node}.json", "--"]
        return subprocess.Popen([*call, *command], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    assert [each.wait(300) for each in [machine(0), machine(1)]] == [0, 0]
    assert not_passed(json.loads((folder / "0.json").read_text())["results"]) == {}
    assert (list((folder / "shared").iterdir()), (folder / "1.json").exists()) == ([], False)
