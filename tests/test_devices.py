"""Devices: `doctor`, one that computes badly, memory, traces, and collectives through the host."""

import json

import pytest

import calling
import on_each_rank
from shardparity.processes.pool import Pool

ROWS = ["check", "BertModel", "--tp", 2, "--parallelizer", "splits:rows", "--checks", "forward"]
DEVICES = ("sound_device:SplitSums", "shardparity.selftest.planted.device:NarrowProducts")


def test_doctor_shows_the_machine_and_tries_a_collective(shardparity):
    finished = shardparity("doctor", "--device", "cpu")
    assert finished.status == 0
    assert all(
        words in finished.out
        for words in ("torch: 2.", "back ends: gloo", "rank 1 on cpu over gloo: a sum and a gather came out right")
    )
    assert "the device 'npu' is absent" in shardparity("doctor", "--device", "npu").err


def test_a_device_that_rounds_its_matrix_inputs_is_caught(shardparity):
    sound, rounding = (shardparity(*ROWS, "--simulate", f"nights:{name}").result for name in ("Sound", "Rounding"))
    assert (sound["outcome"], rounding["outcome"]) == ("pass", "mismatch")
    assert sound["device_ratio"] <= 1 < 1000 < rounding["device_ratio"]
    assert rounding["message"].startswith("without any split, nights:Rounding differs from the CPU")


def test_a_device_that_rounds_too_much_in_16_bits_is_caught(shardparity):
    words = ["LlamaForCausalLM", "--checks", "forward", "--dtype", "bfloat16"]
    result = shardparity("check", *words, "--simulate", "shardparity.selftest.planted.device:NarrowProducts").result
    assert (result["outcome"], 3 < result["device_ratio"] < 30) == ("mismatch", True)


@pytest.mark.parametrize(
    ("model", "dtype", "seed"),
    [
        ("BertModel", "float16", 1),
        ("LlamaForCausalLM", "float16", 1),
        ("ConvNextForImageClassification", "bfloat16", 1),
    ],
)
def test_a_device_that_moves_every_value_a_little_is_told_from_a_sound_one(shardparity, model, dtype, seed):
    words = ["check", model, "--checks", "forward", "--dtype", dtype, "--seed", seed, "--skip-calls", "varied"]
    sound, bad = (shardparity(*words, "--simulate", device).result for device in DEVICES)
    assert (sound["outcome"], bad["outcome"]) == ("pass", "mismatch")
    assert sound["device_ratio"] < 2.25 < 3 < bad["device_ratio"]
    assert "differs from the CPU: the median error" in bad["message"]


def test_a_device_is_caught_though_the_models_other_rounding_covers_its_products(shardparity):
    words = ["check", "ConvNextForImageClassification", "--checks", "forward", "--dtype", "float16", "--seed", 1]
    sound, bad = (shardparity(*words, "--skip-calls", "varied", "--simulate", device).result for device in DEVICES)
    assert (sound["outcome"], bad["outcome"]) == ("pass", "mismatch")
    assert sound["device_ratio"] < 2.25 < 6 < bad["device_ratio"]
    assert "differs from the CPU: a linear layer alone" in bad["message"]


def test_a_model_without_linear_layers_is_not_failed_for_the_devices_products(shardparity):
    words = ["check", "ResNetModel", "--checks", "forward", "--dtype", "float16", "--skip-calls", "varied"]
    assert shardparity(*words, "--simulate", DEVICES[1]).result["outcome"] == "pass"


def test_a_device_that_raises_is_an_error_and_no_skip(shardparity):
    result = shardparity(*ROWS, "--simulate", "nights:Broken").result
    assert result["outcome"] == "error"
    assert "fails where the CPU does not: RuntimeError: an illegal memory access" in result["message"]


def test_running_out_of_memory_fails_one_case(shardparity):
    words = [
        "--models",
        "BertModel,BertForMaskedLM",
        "--tp",
        2,
        "--checks",
        "forward",
        "--parallelizer",
        "nights:hungry",
    ]
    finished = shardparity("run", *words)
    assert finished.outcomes == ["error", "pass"]
    assert "OutOfMemoryError" in finished.results[0]["message"]


def test_each_rank_writes_a_trace_and_its_cost_is_recorded(shardparity, folder):
    result = shardparity(*ROWS, "--traces", "traces").result
    traces = sorted((folder / "traces").glob("BertModel-tp2-forward-*/*"))
    assert [trace.name for trace in traces] == ["rank0.json", "rank1.json"]
    assert any("all_reduce" in event["name"] for event in json.loads(traces[1].read_text())["traceEvents"])
    assert 0 < result["cost"]["seconds"] < result["seconds"]
    assert (result["attention"], result["shared_devices"]) == ("sdpa", False)


def test_a_gather_keeps_clear_of_the_race_in_gloo(on_ranks):
    for wholes, plain in on_ranks(2, on_each_rank.gathers):
        assert wholes == [[0, 1, 2], [[0, 1], [2, 3]], [], [0, 1], [[0, 0], [1, 1]]]
        assert plain == len(wholes)


def test_collectives_give_the_same_through_the_host():
    with Pool(["rank 0", "rank 1"]) as pool:
        calling.connect(pool)
        plain, staged = (calling.call(pool, on_each_rank.collectives, each) for each in (False, True))
    assert plain == staged
    assert plain[1]["received"] == [3.0, 3.0]
