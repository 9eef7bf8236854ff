"""What is installed runs the main job from an empty folder, with nothing of the checkout."""

import json
import os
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
    def python(*words, **options):
        return subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True, text=True, **options)

    source = f"git+{project_root.as_uri()}"
    if way == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", project_root)
        (source,) = (folder / "dist").iterdir()
    python("-m", "pip", "install", "--no-deps", "--target", "site", source)
    (empty := folder / "empty").mkdir()
    there = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(folder / "site"), "HF_HUB_OFFLINE": "1"}}

    where = "from shardparity.system.files import fixture_path; print(fixture_path('shrink.toml'))"
    assert python("-c", where, **there).stdout.startswith(str(folder / "site"))
    python("-m", "shardparity", "run", "--shard", "1/10", "--strict", "--out", "run.json", **there)
    assert {result["outcome"] for result in json.loads((empty / "run.json").read_text())["results"]} == {"pass"}
    # A report refuses a shard without the others.
    python("-m", "shardparity", "check", "BertModel", "--checks", "forward", "--out", "whole.json", **there)
    python("-m", "shardparity", "report", "whole.json", "--out", "report.html", **there)
    assert "<script" in (empty / "report.html").read_text()
