"""A failure's command repeats it, however its settings were given."""

import re
import shlex
import sys

import pytest

from shardparity import assert_parity
from shardparity.cases.case import Case
from shardparity.cases.command import command_for
from shardparity.cases.spec import ModelSpec, Source, Task
from shardparity.config.flags import COMMON_FLAGS
from shardparity.config.loading import load_settings
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.system import importing

SPLIT = """
from splits import rows

def split(model, mesh):
    return rows(model, mesh, biases=2 if model.config.hidden_act == "relu" else 1)
"""
RECIPES = {"bert": {"config": {"hidden_act": "relu"}}}
TOML = '[recipes.bert.config]\nhidden_act = "relu"\n'
CHECK = ("check", "BertModel", "--tp", 2, "--checks", "forward", "--parallelizer", "with_relu:split")


@pytest.mark.parametrize("way", ["api", "api beside a config", "config", "found config", "flag"])
def test_the_printed_command_fails_as_the_case_did(shardparity, folder, way):
    (folder / "with_relu.py").write_text(SPLIT)
    if way.startswith("api"):
        (folder / "shardparity.toml").write_text("atol = 1e9\n") if way != "api" else None
        with pytest.raises(AssertionError) as failed:
            settings = {"checks": "forward", "recipes": RECIPES, "skip_calls": "varied", "diagnosis": False}
            assert_parity("BertModel", "with_relu:split", {"tp": 2}, **settings)
        printed = str(failed.value)
    elif way == "flag":
        printed = shardparity(*CHECK, "--set", 'recipes={"bert": {"config": {"hidden_act": "relu"}}}').out
    else:
        (folder / (name := "mine.toml" if way == "config" else "shardparity.toml")).write_text(TOML)
        printed = shardparity(*CHECK, *["--config", name] * (way == "config")).out
    again = shardparity(*shlex.split(re.search("repeat with: shardparity (.*)", printed)[1])).result
    assert (again["outcome"], again["message"] in printed) == ("mismatch", True)


def settings_of(command):
    """As the command line reads them."""
    flags, words = {}, iter(shlex.split(command)[3:])
    for word in words:
        flag = next(each for each in COMMON_FLAGS if word == f"--{each.spelled}")
        value = next(words) if flag.metavar else True
        flags[flag.name] = [*flags.get(flag.name, []), value] if flag.repeatable else value
    return load_settings(flags)


def case_of(settings):
    return Case(ModelSpec("BertModel", "bert", Task.BASE, Source.TINY), Plan(tp=2), "training", {}, settings)


CHANGED = {
    "parallelizer": "mine:split",
    "imports": ["a", "b"],
    "device": "cpu",
    "attention": "eager",
    "extra_outputs": False,
    "skip_calls": ["one-row"],
    "timeout": 5,
    "atol": 0,
    "rtol": 0.5,
    "strict": True,
    "expectations": "it's known.toml",
    "simulate": "a:b",
    "trust_remote_code": True,
    "trust_pickles": True,
    "hub_kernels": True,
    "memory": 2,
    "rank_memory": 3,
    "recipes": RECIPES,
    "samples": {"text": "https://example.com/a.txt"},
    "own_models": {"mine": {"_target_": "torch.nn.Linear", "_args_": [2, 2]}},
    "training": {"steps": 5, "betas": [0.5, 0.6], "dataset": {"text": "https://example.com/a.txt"}},
    "seed": 7,
    "dtype": "float16",
}


@pytest.mark.parametrize("name", CHANGED)
def test_a_setting_that_came_from_no_file_is_in_the_command(folder, name):
    settings = Settings.parse({name: CHANGED[name]}, "the test")
    assert getattr(settings_of(command_for(case_of(settings))), name) == getattr(settings, name)


def test_a_flag_that_undid_the_config_is_in_the_command(folder):
    (folder / "shardparity.toml").write_text("atol = 1\nextra_outputs = false\nshrink = true\n[training]\nsteps = 9\n")
    settings = load_settings({"set": ["atol=null", "extra_outputs=true"], "training": ["steps=3"]})
    again = settings_of(command_for(case_of(settings)))
    assert (again.atol, again.extra_outputs, again.shrink, again.training.steps) == (None, True, False, 3)


def test_a_table_that_was_emptied_stays_so(folder):
    (folder / "shardparity.toml").write_text("[options]\nsafe = true\n[plan]\nmicrobatches = 2\n")
    again = settings_of(command_for(case_of(load_settings({"set": ["options={}", "plan={}"]}))))
    assert (again.options, again.plan.options) == ({}, {})


@pytest.mark.parametrize(("module", "imports"), [("mine", ("mine",)), ("conftest", None), ("__main__", None)])
def test_a_registered_class_is_in_the_command_or_there_is_none(folder, monkeypatch, module, imports):
    (folder / f"{module}.py").touch()
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    monkeypatch.setattr(importing, "_registering_modules", {module: str(folder / f"{module}.py")})
    command = command_for(case_of(Settings()))
    assert (settings_of(command).imports if command else None) == imports
