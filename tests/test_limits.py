"""Files that are too large, too deep, cut short, from the future, or pickles."""

import json

import pytest
import torch

from shardparity import UsageError
from shardparity.core.config import load_settings
from shardparity.core.expectations import Expectations
from shardparity.core.run import Run

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 30))
FILES = {
    "lists.toml": ("options.x = " + "[" * 40 + "]" * 40, "nested more than 32"),
    "endless.toml": ("options.x = " + "[" * 500_000, "nested more than 32"),
    "key.toml": ("a." * 400_000 + "a = 1", "nested more than 32"),
    "quoted.toml": ('"a" . ' * 100_000 + "a = 1", "nested more than 32"),
    "large.toml": ("#" * 2**20 + "\n", "larger than 1 MiB"),
    "endless.yaml": ("options: " + "[" * 500_000, "nested more than 32"),
    "circle.yaml": ("options: &a {x: *a}", "nested more than 32"),
    "aliases.yaml": (ALIASES, "more than 20,000 values"),
    "merges.yaml": (MERGES, "more than 20,000 values"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_config_past_a_limit_is_refused(folder, name):
    (folder / name).write_text(FILES[name][0])
    with pytest.raises(UsageError, match=FILES[name][1]):
        load_settings({"config": name})


def test_a_config_within_the_limits_is_read(folder):
    (folder / "a.yaml").write_text("options:\n  a: &a {x: 1}\n  b: {<<: *a}\n  c: " + "[" * 30 + "]" * 30)
    assert load_settings({"config": "a.yaml"}).options["b"] == {"x": 1}


@pytest.mark.parametrize("depth", [40, 100_000])
def test_a_flag_and_expectations_have_the_same_limit(folder, depth):
    (folder / "known.toml").write_text(f"expect = {'[' * depth}{']' * depth}")
    with pytest.raises(UsageError, match="nested more than 32"):
        Expectations.load("known.toml")
    with pytest.raises(UsageError, match="nested more than 32"):
        load_settings({"option": [f"x={'[' * depth}{']' * depth}"]})


def test_a_run_file_that_is_cut_anywhere_is_refused(made_up_run):
    path = made_up_run(1, {"a": {}, "b": {}})
    whole = path.read_bytes()
    for length in range(12, len(whole) - 1):
        with pytest.raises(UsageError, match="is truncated"):
            Run.parse(whole[:length], path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema": 2}, "has schema 2, not 1; upgrade"),
        ({"results": 5}, "damaged"),
        ({"environment": {"x": json.loads("[" * 50 + "]" * 50)}}, "nested more than 32"),
    ],
)
def test_a_run_file_of_another_shape_is_refused(made_up_run, change, message):
    path = made_up_run(1, {"a": {}})
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UsageError, match=message):
        Run.read(path)


def test_a_huge_file_is_refused_unread(folder):
    with (folder / "huge.json").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(UsageError, match="larger than 1024 MiB"):
        Run.read(folder / "huge.json")
    with pytest.raises(UsageError, match="not a run file"):
        Run.start("huge.json")


class _LeavesAMark:
    def __reduce__(self):
        return open, ("mark", "w")


def test_of_a_pickled_checkpoint_only_tensors_are_read(shardparity, save_tiny, folder):
    from safetensors.torch import load

    checkpoint = save_tiny("GPT2Model")
    weights = load((checkpoint / "model.safetensors").read_bytes())
    (checkpoint / "model.safetensors").unlink()
    torch.save(weights | {"extra": _LeavesAMark()}, checkpoint / "pytorch_model.bin")
    run = shardparity("check", checkpoint, "--checks", "forward")
    assert (run.status, "more than tensors" in run.err, (folder / "mark").exists()) == (2, True, False)
