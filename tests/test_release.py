"""What is installed runs the main job and an audit from an empty folder, with nothing of the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest


def test_the_lowest_environment_pins_every_declared_bound(project_root):
    declared = tomllib.loads((project_root / "pyproject.toml").read_text())["project"]["dependencies"]
    pinned = (project_root / "constraints-lowest.txt").read_text().splitlines()[1:]
    assert pinned == [each.replace(">=", "==") for each in declared]


@pytest.mark.parametrize("command", ["check", "run", "nightly", "selftest", "qualify", "list", "report", "expect"])
def test_every_command_has_its_help(shardparity, command):
    shown = shardparity(command, "--help")
    assert (shown.status, f"shardparity {command} [OPTIONS]" in shown.out) == (0, True)


def test_check_without_a_model_runs_nothing(shardparity):
    refused = shardparity("check")
    assert (refused.status, "MODEL" in refused.err, refused.document) == (2, True, None)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(folder, project_root, way):
    (empty := folder / "empty").mkdir()
    programs = folder / "venv" / "bin"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    environment |= {"PATH": f"{programs}{os.pathsep}{os.defpath}", "HF_HUB_OFFLINE": "1"}

    def run(*words, status=0):
        done = subprocess.run([*map(str, words)], cwd=empty, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", programs.parent)
    source = f"git+{project_root.as_uri()}"
    if way == "wheel":
        run("pip", "wheel", "--no-deps", "--wheel-dir", folder / "dist", project_root)
        (source,) = (folder / "dist").iterdir()
    run("pip", "install", "--no-compile", "--constraint", project_root / "constraints.txt", source)

    where = "from shardparity.system.files import fixture_path; print(fixture_path('shrink.toml'))"
    assert run("python", "-c", where).startswith(str(programs.parent))
    run("shardparity", "run", "--strict", "--out", "run.json")
    assert {result["outcome"] for result in json.loads((empty / "run.json").read_text())["results"]} == {"pass"}
    run("shardparity", "report", "run.json", "--out", "report.html")
    assert "<script" in (empty / "report.html").read_text()

    shutil.copy(project_root / "examples" / "tutorial" / "train.py", empty)
    audited = run("shardparity", "audit", "--", "torchrun", "--standalone", "--nproc-per-node", 2, "train.py", status=1)
    assert "mean of means" in " ".join(audited.split())
