import dataclasses
import json
import os
import shutil
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pytest

import calling
from shardparity import cli
from shardparity.processes.pool import Pool
from shardparity.results.result import Result
from shardparity.results.run_file import Run

ROOT = Path(__file__).parents[1]


@dataclass
class Finished:
    status: int
    out: str
    err: str
    document: dict | None

    @property
    def results(self):
        return self.document["results"]

    @property
    def result(self):
        (only,) = self.results
        return only

    @property
    def outcomes(self):
        return [result["outcome"] for result in self.results]


@pytest.fixture
def project_root():
    return ROOT


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder, with no config to find."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDPARITY_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def shardparity(folder, monkeypatch, capsys):
    """The command, run in this process so that every test shares one fork server. Its ranks are real."""
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def run(*words, diagnosis=False, varied=False):
        """Unless `varied`, the checks make only their usual calls."""
        out = folder / "run.json"
        out.unlink(missing_ok=True)
        words = [str(word) for word in words]
        own_out = ["--out", str(out)] if words[0] in ("check", "run") and "--out" not in words else []
        quickly = ["--no-diagnosis"] if words[0] in ("check", "run") and not diagnosis else []
        if words[0] in ("check", "run") and not varied and "--skip-calls" not in words:
            quickly += ["--skip-calls", "varied"]
        monkeypatch.setattr(sys, "argv", ["shardparity", *words, *own_out, *quickly])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed = capsys.readouterr()
        document = json.loads(out.read_text()) if out.exists() else None
        return Finished(stopped.value.code, printed.out, printed.err, document)

    return run


@pytest.fixture(scope="session")
def on_ranks():
    """Runs a function of tests/subjects on warm ranks, and returns each rank's answer."""
    pools = {}

    def run(size, function, *arguments):
        if not (size in pools and pools[size].size):
            pools[size] = calling.connect(Pool([f"rank {rank}" for rank in range(size)]))
        return calling.call(pools[size], function, *arguments)

    yield run
    for pool in pools.values():
        pool.close()


@pytest.fixture
def save_tiny(folder):
    """Saves a tiny model as a real checkpoint, with no tokenizer."""

    def save(class_name, name="checkpoint", **config):
        from shardparity.catalog.build import build
        from shardparity.catalog.classes import find_class

        recipes = json.dumps({class_name: {"config": config}}) if config else ""
        build(dataclasses.replace(find_class(class_name), recipes=recipes)).model.save_pretrained(folder / name)
        return folder / name

    return save


@pytest.fixture
def made_up_run(folder):
    """Writes the run file of a night. Each result is a pass, but for the fields that are given for it."""

    def write(day, results, **environment):
        def result(model, fields):
            texts = dict.fromkeys(("model_type", "task", "location", "variant", "command"), "")
            usual = {"id": model, "model": model, "source": "tiny", "parallelizer": "builtin", "plan": {"pp": 2}}
            usual |= {
                "plan_options": {},
                "options": {},
                "check": "forward",
                "dtype": "float32",
                "seed": 0,
                "seconds": 1,
            }
            usual |= {"outcome": "pass", "expected": fields.get("outcome", "pass") in ("pass", "unsupported")}
            return Result(**texts | usual | {"ratio": 1.0, "limit": 10} | fields)

        environment = {"hardware": "cpu", "torch": "2.13.0"} | environment
        path = folder / f"night-{day}-{len(list(folder.glob('night-*')))}.json"
        Run(path, environment, [result(*each) for each in results.items()], datetime(2026, 3, day, tzinfo=UTC)).save(
            True
        )
        return path

    return write


@pytest.fixture(scope="session")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1280,1000"):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="session")
def program():
    return _program


def _program(name):
    """CI installs them all, so there a missing one is a failure."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("SHARDPARITY_ALL_PROGRAMS") else pytest.skip)(f"{name} is not installed")
    return path
