"""Embeddings and output projections that are computed in slices."""

import pytest
import torch

import on_split_models
import trained_apart
from on_each_rank import assert_same

BOTH = {"embedding_slices": 3, "projection_slices": 4}


@pytest.mark.parametrize(
    "class_name", ["GPT2LMHeadModel", "BartForConditionalGeneration", "MobileBertForMaskedLM", "IBertForMaskedLM"]
)
def test_outputs_and_gradients_agree(on_ranks, class_name):
    assert on_ranks(1, trained_apart.one_step, class_name, BOTH) == [1]


def test_one_device_needs_no_process_group():
    plain, ids = trained_apart.tiny("GPT2LMHeadModel"), torch.arange(200).view(4, 50)
    assert_same(trained_apart.split(plain, **BOTH)(ids), plain(ids))
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("model", ["T5ForConditionalGeneration", "ViTForImageClassification", "Wav2Vec2ForCTC"])
def test_one_device_passes_with_evidence_of_the_slices(shardparity, model):
    finished = shardparity(
        "check", model, "--pp", 1, "--embedding-slices", 3, "--projection-slices", 2, "--checks", "forward,roundtrip"
    )
    assert finished.outcomes == ["pass", "pass"]
    assert finished.results[0]["plan"] == {}
    assert "--pp 1 --embedding-slices 3 --projection-slices 2" in finished.results[0]["command"]


@pytest.mark.parametrize(("counts", "rows"), [([1, 3], [52, 159]), ([0, 2, 1], [0, 140, 71])])
def test_each_stage_holds_its_own_slices_of_a_tied_weight(on_ranks, counts, rows):
    assert on_ranks(len(counts), on_split_models.rows_on_this_stage, counts) == rows


@pytest.mark.parametrize(
    ("class_name", "plan"),
    [
        ("GPT2LMHeadModel", {"embedding_slices_per_stage": [1, 3]}),
        ("GPT2LMHeadModel", {"embedding_slices_per_stage": [2, 0], "projection_slices_per_stage": [0, 3]}),
        ("T5ForConditionalGeneration", {"embedding_slices_per_stage": [0, 2], "projection_slices": 3}),
        ("LlamaForCausalLM", {"projection_slices_per_stage": [2, 1]}),
        ("BertForSequenceClassification", {"projection_slices_per_stage": [2, 0]}),
    ],
)
def test_slices_per_stage(on_ranks, shardparity, class_name, plan):
    assert max(on_ranks(2, trained_apart.one_step, class_name, {"pp": 2} | plan)) < 1
    flags = [f"--{name.replace('_', '-')}={str(value).strip('[]')}" for name, value in plan.items()]
    assert shardparity("check", class_name, *flags, "--checks", "forward,roundtrip").outcomes == ["pass", "pass"]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("ViTModel --pp 1 --projection-slices 2", "has no projection"),
        ("ViTForImageClassification --pp 1 --projection-slices 4", "up to 3 would work"),
        ("ViTModel --embedding-slices-per-stage 1,1", "embedding_slices would work"),
        ("GPT2LMHeadModel --embedding-slices-per-stage 1,1 --projection-slices-per-stage 1,2", "is tied to"),
    ],
)
def test_slices_that_a_model_cannot_have_are_unsupported(shardparity, words, reason):
    result = shardparity("check", *words.split(), "--checks", "forward").result
    assert result["outcome"] == "unsupported"
    assert reason in result["message"]


@pytest.mark.parametrize(
    ("split", "flag", "count", "outcome"),
    [
        ("head_in_three_slices", "--projection-slices", 3, "pass"),
        ("head_in_three_slices", "--projection-slices", 4, "inconclusive"),
        ("head_in_three_slices", "--embedding-slices", 3, "inconclusive"),
        ("nothing", "--projection-slices", 2, "inconclusive"),
    ],
)
def test_a_pass_needs_calls_on_slices(shardparity, split, flag, count, outcome):
    finished = shardparity(
        "check", "GPT2LMHeadModel", "--pp", 1, flag, count, "--parallelizer", f"splits:{split}", "--checks", "forward"
    )
    assert finished.result["outcome"] == outcome


def test_every_table_must_be_sliced(shardparity):
    words = ("--pp", 1, "--embedding-slices", 2, "--parallelizer", "splits:one_of_two_tables_in_slices")
    result = shardparity("check", "FSMTModel", *words, "--checks", "forward").result
    assert (result["outcome"], "decoder.embed_tokens was computed whole" in result["message"]) == ("inconclusive", True)
