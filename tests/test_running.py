"""The run file, pytest and torchrun, each through a process of its own."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

FIELDS = {"id", "model", "model_type", "parallelizer", "plan", "check", "dtype"}
FIELDS |= {"outcome", "expected", "ratio", "error", "noise", "seconds"}


@pytest.fixture
def python(folder, project_root):
    def run(*words):
        environment = os.environ | {"PYTHONPATH": str(project_root / "tests" / "subjects"), "HF_HUB_OFFLINE": "1"}
        call = [sys.executable, *map(str, words)]
        return subprocess.run(call, capture_output=True, text=True, timeout=300, env=environment)

    return run


@pytest.fixture
def suites(python, project_root):
    def run(*words, checks="forward,roundtrip"):
        return python(
            "-m", "pytest", project_root / "suites", "-p", "no:cacheprovider", "--parity-checks", checks, *words
        )

    return run


def test_the_run_file(shardparity):
    run = shardparity("check", "vit", "--checks", "forward", "--microbatches", 3, "--seed", 7)
    assert "vit is a model type: 3 classes" in run.out
    assert (run.document["schema"], run.document["complete"]) == (1, True)
    assert {"torch", "transformers", "device"} <= run.document["environment"].keys()
    first = run.results[0]
    assert first.keys() >= FIELDS
    assert first["id"] == "tiny:ViTForImageClassification/builtin/pp2+microbatches=3/forward/float32/seed7"
    assert (first["model_type"], first["plan"], first["expected"]) == ("vit", {"pp": 2}, True)


def test_pytest_under_xdist_is_the_same_run_and_writes_junit(suites, shardparity, folder):
    done = suites("-n", 2, "--parity-models", "convnext", "--parity-out", "p.json", "--junitxml", "junit.xml")
    assert done.returncode == 0, done.stdout
    assert "6 pass, 0 skipped" in done.stdout

    def essence(results):
        return sorted((each["id"], each["outcome"], each["ratio"] or 0) for each in results)

    own = json.loads((folder / "p.json").read_text())["results"]
    assert essence(own) == essence(
        shardparity("run", "--models", "convnext", "--checks", "forward,roundtrip", varied=True).results
    )
    listed = {each.get("value") for each in ElementTree.parse(folder / "junit.xml").findall(".//property[@name='id']")}
    assert listed == {each["id"] for each in own}


def test_pytest_fails_on_an_error_and_keeps_its_text_as_text(suites, folder):
    flags = ("--parity-models", "BertModel", "--parity-parallelizer", "splits:raising", "--parity-tp", 2)
    done = suites(*flags, "--junitxml", "junit.xml", checks="forward")
    assert done.returncode == 1
    (case,) = ElementTree.parse(folder / "junit.xml").findall(".//testcase")
    assert "no kernel for [bold]this" in case.find("failure").text
    assert "repeat with: shardparity check BertModel" in case.find("failure").text


def test_pytest_does_not_succeed_on_skips_alone(suites):
    done = suites("--parity-models", "BertModel", "--parity-parallelizer", "splits:Declining")
    assert (done.returncode, "nothing was proven" in done.stdout) == (1, True)


@pytest.mark.parametrize("more", [(), ("-n", 2)], ids=["alone", "xdist"])
def test_pytest_refuses_a_wrong_call_with_status_2(suites, more):
    done = suites("--parity-dtype", "float23", *more)
    assert done.returncode == 2
    assert "did you mean 'float32'" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr


@pytest.mark.slow
def test_a_class_registered_in_a_conftest_reaches_the_ranks(python, folder, project_root):
    (folder / "conftest.py").write_text((project_root / "tests" / "subjects" / "registering.py").read_text())
    (folder / "test_own.py").write_text((project_root / "suites" / "test_forward.py").read_text())
    done = python("-m", "pytest", "--parity-models", "BertModel")
    assert (done.returncode, "1 mismatch" in done.stdout) == (1, True), done.stdout


def test_nothing_at_the_top_imports_torch(python):
    script = "import sys, shardparity.cli, shardparity.plugin, shardparity.pytest_run; print('torch' in sys.modules)"
    assert python("-c", script).stdout == "False\n"


# A thread of gloo is left to free a tensor, and runs only when the script rests, as may happen on a busy machine.
A_LATE_THREAD = """
import os, sys
torch.distributed.barrier()
core = sorted(os.sched_getaffinity(0))[-torch.distributed.get_rank()]
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, {core})
    os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
sys.setswitchinterval(60)
torch.distributed.all_reduce(torch.ones(10**6), async_op=True)
sum(range(3 * 10**7))
"""


@pytest.mark.parametrize(
    "ending", ["torch.distributed.destroy_process_group()\n", A_LATE_THREAD], ids=["usual", "late"]
)
def test_a_script_under_torchrun(python, folder, ending):
    (folder / "script.py").write_text(
        "import torch, transformers, shardparity\n"
        "torch.manual_seed(0)\n"
        "plain = transformers.GPT2Model(transformers.GPT2Config(n_layer=2, n_embd=24)).eval()\n"
        "twin = shardparity.pipelined_class(type(plain)).from_transformers(plain, shardparity.Plan(pp=2))\n"
        "ids = torch.arange(12).view(3, 4)\n"
        "torch.testing.assert_close(twin.parallelize()(ids.to(twin.device))[0].cpu(), plain(ids)[0])\n"
        "open(f'rank{torch.distributed.get_rank()}', 'w').close()\n" + ending
    )
    meeting = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1")
    done = python("-m", "torch.distributed.run", *meeting, "--nproc-per-node", 2, "script.py")
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in folder.glob("rank*")) == ["rank0", "rank1"]


def test_help_and_an_unrelated_projects_pytest_import_no_torch(python, folder):
    (folder / "test_other.py").write_text(
        "def test_it(request):\n    assert request.config.pluginmanager.has_plugin('shardparity')\n"
    )
    for call in (("shardparity", "--help"), ("pytest", "test_other.py", "-s")):
        done = python("-X", "importtime", "-m", *call)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert (done.returncode, "shardparity.config.flags" in imported) == (0, True)
        assert not imported & {"torch", "transformers"}
