"""Replicas, and several splits on one mesh."""

import math

import pytest

import on_split_models
import trained_apart
from shardparity import Plan
from shardparity.catalog.build import build
from shardparity.catalog.classes import find_class
from shardparity.inputs.make import make_batch

SINGLE = [{"pp": 2}, {"tp": 2}, {"fsdp": 2}, {"dp": 2}]


def size_of(plan):
    return math.prod(Plan(**plan).degrees.values())


@pytest.mark.parametrize(
    ("class_name", "plan", "share"),
    [
        ("GPT2LMHeadModel", {"pp": 2}, 0.5),
        ("T5ForConditionalGeneration", {"pp": 2, "microbatches": 3}, 0.62),
        ("MixtralForCausalLM", {"dp": 2}, 1),
        ("CLIPModel", {"fsdp": 2}, 0.5),
        ("Wav2Vec2ForPreTraining", {"fsdp": 2}, 0.5),
        ("AlbertForMaskedLM", {"fsdp": 2}, 0.5),
        ("GPT2LMHeadModel", {"pp": 2, "tp": 2}, 0.3),
        ("T5ForConditionalGeneration", {"pp": 2, "fsdp": 2}, 0.31),
        ("BertForMaskedLM", {"dp": 2, "fsdp": 2}, 0.5),
        ("GPT2LMHeadModel", {"fsdp": 2, "tp": 2, "embedding_slices": 2}, 0.3),
        ("MixtralForCausalLM", {"fsdp": 2, "tp": 2}, 0.3),
        ("BertForMaskedLM", {"pp": 2, "tp": 2, "embedding_slices_per_stage": [1, 2]}, 0.3),
        ("BertForMaskedLM", {"pp": 2, "fsdp": 2, "embedding_slices_per_stage": [0, 2]}, 0.3),
    ],
)
def test_outputs_and_gradients_agree(on_ranks, class_name, plan, share):
    assert max(on_ranks(size_of(plan), trained_apart.one_step, class_name, plan)) <= share


@pytest.mark.parametrize(
    "words",
    ["LlamaForCausalLM --pp 2 --tp 2 --dp 2", "GPT2LMHeadModel --pp 2 --fsdp 2 --tp 2", "BertModel --dp 2 --fsdp 2"],
)
def test_products_pass(shardparity, words):
    assert shardparity("check", *words.split(), "--checks", "forward,roundtrip").outcomes == ["pass", "pass"]


def test_fused_weights_gather_in_their_own_order_under_both_splits(on_ranks):
    whole, *_ = on_ranks(4, on_split_models.weights_gather_in_their_own_order, "GPT2Model", {"fsdp": 2, "tp": 2})
    assert whole == []


@pytest.mark.parametrize("plan", [*SINGLE, {"pp": 2, "embedding_slices_per_stage": [1, 1]}], ids=str)
@pytest.mark.parametrize(
    "script",
    [
        on_split_models.bad_ids_raise_and_the_model_goes_on,
        on_split_models.the_users_weights_and_their_hooks_survive,
        on_split_models.gradients_reach_the_arguments,
    ],
)
def test_script_holds_under_each_split(on_ranks, script, plan):
    assert on_ranks(2, script, plan) == [None, None]


@pytest.mark.parametrize("plan", [{"tp": 2}, {"fsdp": 2}], ids=str)
@pytest.mark.parametrize("class_name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_generation(on_ranks, class_name, plan):
    assert on_ranks(2, on_split_models.generates_alike, class_name, plan) == [None, None]


def test_a_model_in_eval_mode_gets_the_settings_for_inference(on_ranks):
    assert on_ranks(2, on_split_models.settings_follow_the_mode) == [["fsdp", "tp"]] * 2


def test_each_check_runs_under_the_settings_that_it_is_about(shardparity):
    finished = shardparity("check", "BertModel", "--fsdp", 2, "--inference", "tp=2", "--checks", "forward,roundtrip")
    assert [(result["check"], result["plan"], result["outcome"]) for result in finished.results] == [
        ("forward", {"tp": 2}, "pass"),
        ("roundtrip", {"tp": 2}, "pass"),
        ("forward", {"fsdp": 2}, "pass"),
        ("roundtrip", {"fsdp": 2}, "pass"),
    ]


@pytest.mark.parametrize("replicas", [2, 3, 8])
def test_every_row_goes_to_one_replica_and_they_get_unequal_numbers(replicas):
    spec = find_class("BertForMaskedLM")
    batch = make_batch(build(spec).model, spec, rows=max(5, 2 * replicas + 1))
    dealt = [batch.dealt(replica, replicas).inputs["input_ids"].tolist() for replica in range(replicas)]
    assert sorted(row for rows in dealt for row in rows) == sorted(batch.inputs["input_ids"].tolist())
    assert {len(rows) for rows in dealt} == {2, 3}


@pytest.mark.parametrize(
    ("split", "axis", "outcome"),
    [
        ("replicated", "--dp", "pass"),
        ("fully_sharded", "--fsdp", "pass"),
        ("first_replicas_rows", "--dp", "mismatch"),
        ("replicas_from_other_weights", "--dp", "mismatch"),
        ("replicated", "--dp 2 --fsdp", "inconclusive"),
    ],
)
def test_torchs_own_replicas_pass_and_wrong_ones_do_not(shardparity, split, axis, outcome):
    finished = shardparity(
        "check", "BertForMaskedLM", *axis.split(), 2, "--parallelizer", f"splits:{split}", "--checks", "forward"
    )
    assert finished.result["outcome"] == outcome


@pytest.mark.parametrize(("spoiled", "outcome"), [("false", "pass"), ("true", "mismatch")])
def test_each_copy_of_a_shared_key_value_head_is_judged(shardparity, save_tiny, spoiled, outcome):
    words = ("--tp", 4, "--parallelizer", "splits:shared_key_value_heads", "--option", f"spoil_a_copy={spoiled}")
    folder = save_tiny("LlamaForCausalLM", num_attention_heads=4, num_key_value_heads=2)
    assert shardparity("check", folder, *words, "--checks", "forward").result["outcome"] == outcome
