"""The harness on the simulated accelerator, which has CUDA's rules about devices and none of its numerics."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import audits
import calling
import on_a_device
from shardparity.processes.pool import Pool
from shardparity.system.memory import room_in_control_groups

TESTS = Path(__file__).parent
ONE, TWO = "0", "0,1"
QUICKLY = ("--skip-calls", "varied", "--no-diagnosis")
NARROW_PRODUCTS = "shardparity.selftest.planted.device:NarrowProducts"
BY_HAND = """
import sys
from shardparity.config.settings import Settings
from shardparity.run.session import Session

for model, way, simulate in (each.split(",") for each in sys.argv[1:]):
    own = {"parallelizer": "on_a_device:by_hand", "options": {"way": way}, "simulate": simulate or None}
    own |= {"diagnosis": False}
    with Session(Settings.parse(own | {"plan": {"tp": 2}, "checks": "forward", "skip_calls": "varied"}, "")) as session:
        result = session.run(session.select(f"on_a_device:{model}").cases[0])
    print(result.outcome, ascii(result.message))
"""


@pytest.fixture(scope="session")
def environment(tmp_path_factory, program):
    program("g++")
    built = tmp_path_factory.mktemp("device")
    subprocess.run([sys.executable, TESTS / "simulated_device/build.py", built], check=True)
    # Under xdist, these runs would take turns on the devices.
    own = {name: value for name, value in os.environ.items() if name != "PYTEST_XDIST_WORKER"}
    return own | {"PYTHONPATH": f"{built}:{TESTS / 'subjects'}", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def python(environment, folder):
    """A new process, since torch loads a back end only as it is imported."""

    def run(*words, devices=ONE, **variables):
        command, variables = [sys.executable, *map(str, words)], environment | variables
        done = subprocess.run(
            command, env=variables | {"SIMULATED_DEVICES": devices}, capture_output=True, text=True, timeout=600
        )
        return done.stdout + done.stderr

    return run


@pytest.fixture
def results(python, folder):
    def run(*words, **variables):
        printed = python("-m", "shardparity", *words, "--out", "run.json", **variables)
        assert (folder / "run.json").exists(), printed
        return json.loads((folder / "run.json").read_text())["results"]

    return run


def failures(results):
    assert results
    return [(result["id"], result["message"]) for result in results if result["outcome"] != "pass"]


@pytest.mark.parametrize(("devices", "shard"), [(ONE, "1/13"), pytest.param(TWO, "2/13", marks=pytest.mark.slow)])
def test_a_slice_of_the_suites_passes(results, folder, devices, shard):
    found = results("run", "--shard", shard, devices=devices)
    assert not failures(found)
    assert {result["shared_devices"] for result in found} == {devices == ONE}
    recorded = json.loads((folder / "run.json").read_text())["environment"]
    assert (recorded["device"], recorded["deterministic"]) == ("sim", False)


def test_labels_that_index_the_batch_are_made_on_the_device(results):
    assert not failures(results("check", "Wav2Vec2ForPreTraining", "--fsdp", 2, "--checks", "training", *QUICKLY))


@pytest.mark.slow
def test_every_call_is_made_on_the_device_and_weights_stay_tied(results):
    assert not failures(results("check", "GPT2LMHeadModel", "--tp", 2, "--checks", "gradients,generate"))


def test_a_shared_device_mends_no_split_and_blames_no_model(python, folder):
    ways = {"waits": "pass", "future": "pass", "ring": "pass", "polls": "pass", "hurries": "mismatch", "gaps": "error"}
    (folder / "cases.py").write_text(BY_HAND)
    printed = python("cases.py", *(f"net,{way}," for way in ways))
    assert [line.split()[0] for line in printed.splitlines()] == [*ways.values()], printed


def test_a_model_that_draws_or_autocasts_still_shows_a_bad_device(python, folder):
    (folder / "cases.py").write_text(BY_HAND)
    cases = [f"{model},waits,{bad}" for model in ("drawing_net", "autocast_net") for bad in ("", NARROW_PRODUCTS)]
    printed = python("cases.py", *cases, "sealed_net,waits,")
    outcomes = [line.split()[0] for line in printed.splitlines()]
    assert outcomes == ["pass", "mismatch", "pass", "mismatch", "inconclusive"], printed
    assert printed.count("differs from the CPU") == 3


@pytest.mark.slow
def test_a_device_is_not_blamed_for_its_own_autocast(results):
    words = ("--tp", 2, "--checks", "forward", "--dtype", "bfloat16", "--skip-calls", "long,eager")
    (result,) = results("check", "WhisperForConditionalGeneration", *words)
    assert (failures([result]), any("autocast" in call for call in result["calls"])) == ([], True)


def test_recomputation_draws_the_same_masks_on_the_device(results):
    words = ("--fsdp", 2, "--checks", "training", "--training", "recompute=true", "--training", "steps=2")
    assert not failures(results("check", "BertForMaskedLM", *words, *QUICKLY))


def test_doctor_splits_a_model_on_a_shared_device(python):
    printed = python("-m", "shardparity", "doctor")
    assert "rank 1 on sim:0 over gloo: a sum and a gather came out right" in printed
    assert all(f"{plan}, gradients: pass" in printed for plan in ("pp2", "tp2", "fsdp2")), printed


@pytest.mark.slow
def test_ranks_that_each_see_only_their_own_device_do_not_share_one(environment, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "shardparity", "doctor"]
    own = [dict.fromkeys(("RANK", "LOCAL_RANK", "SIMULATED_DEVICES"), rank) for rank in "01"]
    ranks = [subprocess.Popen(command, env=environment | meeting | each, stdout=subprocess.PIPE) for each in own]
    printed = b"".join(rank.communicate(timeout=300)[0] for rank in ranks).decode()
    assert "rank 1 on sim:0 over simccl" in printed
    assert [rank.returncode for rank in ranks] == [0, 0], printed


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_the_transformers_adapter_uses_the_chosen_device(results, device):
    words = ("--tp", 2, "--parallelizer", "transformers", "--checks", "forward", "--device", device)
    assert not failures(results("check", "LlamaForCausalLM", *words, *QUICKLY))


@pytest.mark.slow
def test_a_script_repeats_a_failure_on_one_device(results, python):
    words = ("--tp", 2, "--parallelizer", "splits:bias_twice", "--checks", "forward", "--repro", "scripts")
    (result,) = results("check", "BertForMaskedLM", *words, *QUICKLY)
    launch = ("--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
    printed = python("-m", "torch.distributed.run", *launch, "--local-addr", "127.0.0.1", result["script"])
    assert "logits is off by" in printed, printed


def test_pipeline_training_leaves_no_descriptor_or_thread(python):
    first, last = python(TESTS.parent / "benchmarks/leaks.py", 3, devices=TWO).splitlines()
    assert first == last
    assert last.startswith("pass")


def test_a_process_that_lost_its_device_goes_no_further(python):
    job = "import calling; calling.call(Pool(['it']), calling.by_name, 'on_a_device:swallow_a_bad_index')"
    printed = python("-c", f"from shardparity.processes.pool import Pool; {job}")
    assert "it raised RuntimeError: sim error: device-side assert triggered" in printed


def test_auto_passes_over_an_accelerator_that_has_no_mesh(python):
    as_on_mps = "import torch; del torch.sim.is_initialized"
    printed = python("-c", f"{as_on_mps}; from shardparity.workers.devices import *; print(find_devices('auto'))")
    assert "type='cpu'" in printed
    assert "torch cannot build a device mesh on sim" in printed


@pytest.fixture
def hub():
    """It has nothing, and lists what it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}, asked
        server.shutdown()


def test_nothing_asks_the_hub_for_code_unless_kernels_are_to_be_tested(results, save_tiny, hub):
    (variables, asked), config = hub, save_tiny("BertForMaskedLM") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "someone/attention"}))
    words = ("check", config.parent, "--tp", 2, "--parallelizer", "on_a_device:fetches_a_kernel", *QUICKLY)

    assert not failures(results(*words, "--checks", "forward", USE_HUB_KERNELS="1", **variables))
    assert asked == []

    (result,) = results(*words, "--checks", "forward", "--hub-kernels", "--device", "cpu", **variables)
    assert any("kernels-community" in path for path in asked), result["message"]
    assert (result["variant"], "--hub-kernels" in result["command"]) == ("hub-kernels", True)
    assert (result["outcome"], "no Hub kernel was loaded" in result["message"]) == ("unsupported", True)


def test_no_group_gives_up_before_the_harness(on_ranks):
    assert on_ranks(2, on_a_device.timeouts_of_new_groups) == [[20, 20]] * 2


def test_the_backward_pass_of_attention_runs_in_the_strict_deterministic_mode():
    with Pool(["it"]) as pool:
        ((plain, overridden, strict),) = calling.call(pool, on_a_device.attention_gradients_with_a_strict_backward)
    assert (overridden, strict) == (plain, [True, False])


@pytest.mark.parametrize(
    ("line", "mount", "limit", "statistic"),
    [("0:", "", "memory.max", "anon"), ("4:memory", "memory", "memory.limit_in_bytes", "total_rss")],
)
def test_a_job_s_memory_limit_is_found_above_its_tasks(tmp_path, line, mount, limit, statistic):
    job = tmp_path / "sys/fs/cgroup" / mount / "slurm/job_7"
    files = {job / limit: "1000\n", job / "memory.stat": f"file 5\n{statistic} 300\n", job / "task_0" / limit: "max\n"}
    for path, text in (files | {tmp_path / "proc/self/cgroup": f"{line}:/slurm/job_7/task_0\n"}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert list(room_in_control_groups(tmp_path)) == [700]


def test_an_audit_passes_a_right_script(python, folder):
    command = audits.loop("fsdp dropout")
    out = python("-m", "shardparity", "audit", "--out", "run.json", "--", *command, devices=TWO, DEVICE="sim")
    run = json.loads((folder / "run.json").read_text())
    assert (audits.not_passed(run["results"]), run["environment"]["device"]) == ({}, "sim"), out
