"""Files that are too large, too deep, cut short, from the future, or pickles."""

import json

import pytest
import torch

from shardparity import UsageError
from shardparity.config.loading import load_settings
from shardparity.results.expectations import Expectations
from shardparity.results.run_file import Run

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


def pickled(checkpoint, name="pytorch_model.bin", **more):
    from safetensors.torch import load

    weights = load((checkpoint / "model.safetensors").read_bytes())
    (checkpoint / "model.safetensors").unlink()
    torch.save(weights | more, checkpoint / name)
    return weights


def test_pickled_weights_are_read_only_when_trusted(shardparity, save_tiny):
    pickled(checkpoint := save_tiny("GPT2Model"))
    refused = shardparity("check", checkpoint, "--checks", "forward")
    assert (refused.status, "--trust-pickles" in refused.err) == (2, True)
    result = shardparity("check", checkpoint, "--checks", "forward", "--trust-pickles").result
    assert (result["outcome"], "--trust-pickles" in result["command"]) == ("pass", True)


@pytest.mark.parametrize("named_by", ["index", "config"])
def test_a_pickle_that_another_file_names_is_refused_too(shardparity, save_tiny, named_by):
    checkpoint = save_tiny("GPT2Model")
    index = {"metadata": {}, "weight_map": dict.fromkeys(pickled(checkpoint, "adapter_model.bin"), "adapter_model.bin")}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index if named_by == "index" else {}))
    if named_by == "config":
        config = json.loads((checkpoint / "config.json").read_text())
        (checkpoint / "config.json").write_text(json.dumps(config | {"transformers_weights": "adapter_model.bin"}))
    assert "--trust-pickles" in shardparity("check", checkpoint, "--checks", "forward").err


def test_of_a_trusted_pickle_only_tensors_are_read(shardparity, save_tiny, folder):
    pickled(checkpoint := save_tiny("GPT2Model"), extra=_LeavesAMark())
    run = shardparity("check", checkpoint, "--checks", "forward", "--trust-pickles")
    assert (run.status, "more than tensors" in run.err, (folder / "mark").exists()) == (2, True, False)
