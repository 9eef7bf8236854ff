"""What the layout promises to those who extend the harness."""

import json
import os
import shutil
import subprocess
import sys

import pytest

CHECK = """
import torch
from shardparity.compare.observation import Measured, Observation

def observe(subject):
    twin = subject.split(subject.model)
    with subject.running(), torch.no_grad():
        states = twin(**subject.fresh_batch().inputs).last_hidden_state
    return Observation({"first token": Measured(states[:, 0])}, main="first token")
"""
WRONG_CALLS = """
from shardparity.processes.pool import Pool
from shardparity.workers import CATALOG, RANK, REFERENCE

Pool([]).run(RANK, lambda rank: rank.build_ahead("a case"), 1)
REFERENCE.proxy(print).run_unsplit(1)
CATALOG.proxy(print).resolve(model=1)
REFERENCE.proxy(print).verdicts()
"""


def test_a_check_is_one_file_and_one_line(folder, project_root):
    for name in ("harness", "fixtures", "suites"):
        shutil.copytree(project_root / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "harness/shardparity/checks/first_token.py").write_text(CHECK)
    table = folder / "harness/shardparity/cases/checks.py"
    table.write_text(table.read_text().replace("_ROWS = (\n", '_ROWS = (\n    Check("first_token"),\n'))
    paths = {"PYTHONPATH": f"{folder}/harness:{project_root}/tests/subjects"}

    def outcomes(prefix, split, *command):
        flags = {"models": "BertModel", "tp": 2, "checks": "first_token", "parallelizer": split, "out": "run.json"}
        call = [sys.executable, "-m", *command, *(f"--{prefix}{name}={value}" for name, value in flags.items())]
        done = subprocess.run(call, env=os.environ | paths, capture_output=True, text=True, timeout=300)
        results = json.loads((folder / "run.json").read_text())["results"]
        return done.returncode, [(each["check"], each["outcome"], each["wrong"]) for each in results]

    assert outcomes("", "splits:bias_twice", "shardparity", "run") == (
        1,
        [("first_token", "mismatch", ["first token"])],
    )
    assert outcomes("parity-", "builtin", "pytest", "suites") == (0, [("first_token", "pass", [])])


@pytest.mark.slow
def test_a_wrong_call_to_a_worker_fails_mypy(folder, project_root):
    pytest.importorskip("mypy")
    (folder / "wrong.py").write_text(WRONG_CALLS)
    done = subprocess.run([sys.executable, "-m", "mypy", folder / "wrong.py"], cwd=project_root, capture_output=True)
    codes = [line.rpartition("[")[2] for line in done.stdout.decode().splitlines() if ": error:" in line]
    assert codes == ["arg-type]", "arg-type]", "arg-type]", "attr-defined]"]
