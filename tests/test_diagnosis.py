"""A mismatch names where it begins, and the patterns that fit and no others."""

import subprocess
import sys

import pytest

LAYERS = "bert.encoder.layer"


def diagnosed(shardparity, split, check, *words, model="BertForMaskedLM", axis="--tp"):
    words = ("--parallelizer", split, "--checks", check, *words)
    return shardparity("check", model, axis, 2, *words, diagnosis=True)


@pytest.mark.parametrize(
    ("split", "check", "place", "patterns"),
    [
        ("splits:mask_dropped", "forward", f"{LAYERS}.0.attention.self", {"padded-rows"}),
        ("splits:one_element_on_rank_one", "forward", "", {"one-rank", "padded-rows"}),
        ("splits:first_mask_kept", "forward", f"{LAYERS}.0.attention.self", {"second-step"}),
        ("ways_in:never_reduced", "forward", f"{LAYERS}.1.output.dense", {"summed-over-ranks"}),
        ("shardparity.selftest.planted.encoder:microbatch_order", "forward", f"{LAYERS}.1", {"rows-permuted"}),
        ("training_faults:gradient_doubled", "gradients", f"{LAYERS}.0.output.dense.weight", {"constant-factor"}),
    ],
)
def test_the_place_and_the_patterns(shardparity, split, check, place, patterns):
    diagnosis = diagnosed(shardparity, split, check).result["diagnosis"]
    assert (diagnosis["parameter"] or diagnosis["module"], set(diagnosis["patterns"])) == (place, patterns)


def test_a_weight_that_differs_after_loading_is_named(shardparity):
    finished = diagnosed(shardparity, "ways_in:FromFolder", "forward", "--option", "forgets_a_norm=true")
    norm = f"{LAYERS}.1.output.LayerNorm"
    assert list(finished.result["diagnosis"]["changed"]) == [f"{norm}.weight", f"{norm}.bias"]
    assert f"diagnosis: the first wrong output is that of {norm}" in finished.out


def test_modules_that_a_stage_runs_for_forms_sake_are_not_blamed(shardparity):
    finished = diagnosed(shardparity, "splits:last_stage_answers", "forward", "--option", "scale=1.5", axis="--pp")
    assert finished.result["diagnosis"]["module"] == f"{LAYERS}.2"
    assert "constant factor of 1.5" in finished.out


def test_a_pass_has_no_diagnosis_and_no_script(shardparity, folder):
    result = diagnosed(shardparity, "splits:rows", "forward", "--repro", "bugs").result
    assert (result["diagnosis"], result["script"], (folder / "bugs").exists()) == (None, None, False)


def test_the_script_shows_the_fault_without_the_harness(shardparity, folder, project_root, monkeypatch):
    split = "training_faults:accumulated_gradient_summed_again"
    script = folder / diagnosed(shardparity, split, "gradients", "--repro", "bugs").result["script"]
    assert "shardparity" not in script.read_text()
    monkeypatch.setenv("PYTHONPATH", str(project_root / "tests/subjects"))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", script]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert shown.returncode == 1
    assert "after 2 backward passes, the gradient of bert.embeddings.LayerNorm.weight is off by" in shown.stdout
    assert "after 1 backward" not in shown.stdout


@pytest.mark.slow
def test_a_fault_that_needs_the_harness_gets_a_script_that_calls_it(shardparity, folder):
    words = ("--option", "fault=NeverUpdates", "--repro", "bugs")
    script = (
        folder / diagnosed(shardparity, "training_faults:Faulty", "training", *words, axis="--fsdp").result["script"]
    )
    with pytest.raises(AssertionError, match="mismatch: BertForMaskedLM, fsdp2 fault=NeverUpdates, training"):
        exec(script.read_text())
