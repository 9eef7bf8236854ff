"""`--resume` keeps a result only if all that it rests on is unchanged."""

import importlib
import json
import shutil
import subprocess
import sys
from types import ModuleType

import pytest
import torch
from safetensors.torch import save_file

from shardparity.results.run_file import Run
from shardparity.results.sources import Sources, combined
from shardparity.workers import source_hooks

CALL = ("run", "--models", "BertModel,BertForMaskedLM", "--tp", 2, "--checks", "forward")
CALL += ("--parallelizer", "mine:split")
# Each way of getting a number, and the file that holds it.
WAYS = {
    "on import": ("from helper import N", "N", "helper.py"),
    "as it runs": ("", "__import__('helper').N", "helper.py"),
    "by path": ("import runpy", "runpy.run_path('helper.py')['N']", "helper.py"),
    "as data": ("", "int(open('plan.txt').read()[-1])", "plan.txt"),
    "hidden": ("", "int(open('.settings/plan').read()[-1])", ".settings/plan"),
    "installed": (
        "import sys; sys.path.append('site-packages')",
        "__import__('kit').N",
        "site-packages/kit/__init__.py",
    ),
}
READING = """
import os, subprocess
from safetensors.torch import load_file
from splits import rows

def split(model, mesh):
    os.getenv("MY_PASSWORD"), os.getenv("MASTER_PORT")
    if load_file("extra.safetensors")["extra"]:
        subprocess.run(["true"])
    return rows(model, mesh, biases=int(os.getenv("BIASES", 1)))
"""
LOOKING = """
import contextlib, glob, os, torch
from pathlib import Path
from splits import rows

def split(model, mesh):
    os.path.exists("override.json"), glob.glob("plans/*"), Path("current").resolve(), open("state", "r+").close()
    for path in ("local.json", "site-packages/kit/plan.json", "ml-packages/kit/plan.json"):
        with contextlib.suppress(OSError):
            open(path).close()
    with contextlib.suppress(ImportError):
        import fastpath
    os.getenv("ALLREDUCE_BYPASS")
    torch.compile(lambda x: x + len(os.getenv("TRACED", "")), fullgraph=True, backend="eager")(torch.ones(1))
    torch.from_file("raw.bin", size=1, dtype=torch.uint8), open("log.txt", "a").write("called")
    with contextlib.suppress(RuntimeError):
        torch.jit.load(f"part{len(mesh.shape)}.pt")
    return rows(model, mesh)
"""


def write_split(folder, way, number):
    opening, expression, name = WAYS[way]
    split = f"def split(model, mesh):\n    return rows(model, mesh, biases={expression})\n"
    (folder / "mine.py").write_text(f"from splits import rows\n{opening}\n{split}")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    # Of another size, or Python would take its cached bytecode.
    (folder / name).write_text(f"N ={' ' * number}{number}")
    return name


@pytest.mark.parametrize("way", WAYS)
def test_a_split_that_has_been_broken_since_is_run_again(shardparity, folder, way):
    call = (*CALL[:2], "BertModel", *CALL[3:], "--resume", "--out", "first.json")
    write_split(folder, way, 1)
    assert shardparity(*call).status == 0
    assert "1 results are kept, and 0 are to come" in shardparity(*call).out
    name = write_split(folder, way, 2).removesuffix("__init__.py")
    again = shardparity(*call)
    assert (again.status, f"since {name} changed" in again.out) == (1, True)
    assert [each.outcome for each in Run.read(folder / "first.json").results] == ["mismatch"]


def test_other_variables_weights_and_programs_are_run_again(shardparity, folder, monkeypatch):
    call = (*CALL[:2], "BertModel", *CALL[3:], "--resume", "--out", "first.json", "--skip-calls", "varied")
    (folder / "mine.py").write_text(READING)
    save_file({"extra": torch.zeros(1)}, "extra.safetensors")
    assert shardparity(*call).status == 0
    for name in ("UNREAD_PASSWORD", "UNREAD", "MASTER_PORT"):
        monkeypatch.setenv(name, "1")
    assert "1 results are kept" in shardparity(*call).out

    monkeypatch.setenv("BIASES", "2")
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    save_file({"extra": torch.ones(1)}, "extra.safetensors")
    again = shardparity(*call)
    assert (again.status, "since $BIASES, $NCCL_*, extra.safetensors changed" in again.out) == (1, True)
    assert "since the program that mine.py starts may have changed" in shardparity(*call).out


def test_a_secret_has_no_digest_and_is_never_taken_as_unchanged(monkeypatch):
    (unset := Sources()).add({"$SECOND_PASS": None})
    assert Sources().changed_since(unset.digests) == []
    monkeypatch.setenv("SECOND_PASS", "weak")
    (now := Sources()).add({"$SECOND_PASS": None})
    assert now.digests == {"$SECOND_PASS": ""}
    assert now.changed_since(unset.digests) == now.changed_since(now.digests) == ["$SECOND_PASS"]


def test_what_a_split_looked_for_counts_as_what_it_read(shardparity, folder, monkeypatch):
    def write(names, text):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    there = ["state", "site-packages/kit/plan.json", "ml-packages/kit/plan.json", "raw.bin", "part1.pt"]
    write([*there, "plans/1", "v1", "v2"], "1")
    write(["mine.py"], LOOKING)
    (folder / "current").symlink_to("v1")
    call = (*CALL[:2], "BertModel", *CALL[3:], "--resume", "--out", "first.json")
    assert shardparity(*call).status == 0
    assert "1 results are kept" in shardparity(*call).out

    write([*there, "plans/2", "override.json", "local.json", "fastpath.py"], "2")
    (folder / "current").unlink()
    (folder / "current").symlink_to("v2")
    monkeypatch.setenv("ALLREDUCE_BYPASS", "1")
    monkeypatch.setenv("TRACED", "1")
    importlib.invalidate_caches()
    looks = [f"the entry {name}" for name in ("current", "local.json", "override.json")]
    changed = {*there, *looks, "the list of plans", "the module fastpath", "$ALLREDUCE_BYPASS", "$TRACED"}
    assert set(Sources().changed_since(Run.read(folder / "first.json").sources)) == changed


@pytest.mark.slow
def test_a_fixture_counts_as_code_under_pytest(folder, project_root):
    def run():
        flags = ["models=BertModel", "skip-calls=varied", "resume", "out=first.json"]
        call = [sys.executable, "-m", "pytest", "test_forward.py", *(f"--parity-{flag}" for flag in flags)]
        return subprocess.run(call, capture_output=True, text=True, timeout=300, check=True).stdout

    shutil.copy(project_root / "suites" / "test_forward.py", folder)
    run()
    fixture = "@pytest.fixture(autouse=True)\ndef fast(monkeypatch): monkeypatch.setenv('NCCL_ALGO', 'Tree')"
    (folder / "conftest.py").write_text(f"import pytest\n{fixture}")
    assert "since conftest.py changed" in run()
    assert "not resuming" not in run()


@pytest.mark.parametrize(("name", "size"), [("plan.py", 0), ("kernels.so", 2**25)])
def test_an_edit_in_a_package_that_workers_start_with_is_a_change(folder, monkeypatch, name, size):
    (file := folder / "site-packages" / "kit" / "inner" / name).parent.mkdir(parents=True)
    file.write_text("N = 1".ljust(size))
    monkeypatch.setitem(sys.modules, "kit", module := ModuleType("kit"))
    module.__file__ = str(file.parents[1] / "__init__.py")
    (earlier := Sources()).add(source_hooks.loaded_before.__wrapped__())
    digests = earlier.digests
    assert {"torch/", "transformers/", "numpy/"} <= digests.keys()
    file.write_text("N = 2".ljust(size))
    assert Sources().changed_since(digests) == ["site-packages/kit/"]


def test_a_crash_is_not_kept_once_its_code_is_mended(shardparity, folder):
    call = (*CALL[:2], "BertModel", *CALL[3:], "--resume", "--out", "first.json")
    write_split(folder, "as it runs", 1)
    (folder / "helper.py").write_text("import os; os._exit(3)")
    assert shardparity(*call).status == 1
    write_split(folder, "as it runs", 1)
    assert shardparity(*call).status == 0


def test_a_merged_run_is_kept_until_its_code_changes(shardparity, folder):
    write_split(folder, "as it runs", 1)
    for index in (1, 2):
        shardparity(*CALL, "--shard", f"{index}/2", "--out", f"{index}.json")
    assert shardparity("merge", "1.json", "2.json", "--out", "all.json").status == 0
    assert "2 results are kept" in shardparity(*CALL, "--resume", "--out", "all.json").out
    write_split(folder, "as it runs", 2)
    assert shardparity(*CALL, "--resume", "--out", "all.json").status == 1


def test_only_the_same_run_is_resumed(shardparity, folder):
    (folder / "known.toml").write_text('expect = [{case = "*", outcome = "error", reason = "new"}]')
    call, path = ("check", "BertModel", "--checks", "forward", "--resume", "--out", "first.json"), folder / "first.json"
    assert shardparity(*call).status == 0
    kept = path.read_bytes()
    assert (shardparity(*call).status, path.read_bytes()) == (0, kept)
    for more, words in (
        (["--seed", 1], "other cases"),
        (["--strict"], "other settings"),
        (["--expectations", "known.toml"], "other settings"),
    ):
        refused = shardparity(*call, *more)
        assert (refused.status, words in refused.err, path.read_bytes()) == (2, True, kept)

    document = json.loads(kept)
    path.write_text(json.dumps(document | {"environment": document["environment"] | {"torch": "2.0.0"}}))
    assert "has the torch 2.0.0" in shardparity(*call).err
    path.write_bytes(kept[:900])
    assert "truncated" in shardparity(*call).err
    path.write_text(json.dumps({key: value for key, value in document.items() if key != "sources"}))
    assert "run again, since it does not record the code" in shardparity(*call).out


def test_other_weights_in_a_folder_are_run_again(shardparity, save_tiny):
    weights = save_tiny("GPT2Model") / "model.safetensors"
    call = ("check", "checkpoint", "--checks", "forward", "--resume", "--out", "first.json")
    assert shardparity(*call).status == 0
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "since checkpoint/model.safetensors changed" in shardparity(*call).out


def test_another_checkout_on_the_path_is_a_change(folder, monkeypatch):
    for name, text in (("a", "right"), ("copy", "right"), ("b", "wrong")):
        (folder / name).mkdir()
        (folder / name / "helper.py").write_text(text)
    monkeypatch.syspath_prepend(folder / "a")
    (earlier := Sources()).add({str(folder / "a" / "helper.py"): None})
    digests = earlier.digests
    monkeypatch.syspath_prepend(folder / "copy")
    assert Sources().changed_since(digests) == []
    monkeypatch.syspath_prepend(folder / "b")
    assert Sources().changed_since(digests) == ["helper.py"]


def test_a_file_that_changed_during_the_run_is_never_the_same(folder):
    (folder / "helper.py").write_text("second")
    (now := Sources()).add({str(folder / "helper.py"): None})
    assert now.changed_since(combined({"helper.py": "first"}, now.digests)) == ["helper.py"]
