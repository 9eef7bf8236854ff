"""The built-in pipeline, through the pipelined classes, on real ranks."""

import random

import pytest
import torch

import on_each_rank
from shardparity import UsageError
from shardparity.parallelizers.builtin.pipeline.layout import allocate
from shardparity.parallelizers.builtin.pipeline.microbatches import split_rows


@pytest.mark.parametrize(
    ("layers", "wanted", "counts"),
    [
        (9, [-1, -1], [4, 5]),
        (12, [2, -1, -1, -1], [2, 3, 3, 4]),
        (4, [0, -1], [0, 4]),
        (4, [4, -1, 0], [4, 0, 0]),
        (6, [1, 5], [1, 5]),
    ],
)
def test_allocation(layers, wanted, counts):
    assert allocate(layers, len(wanted), wanted) == counts


def test_default_allocation_is_balanced_and_complete():
    chance = random.Random(0)
    for _ in range(200):
        stages = chance.randint(2, 8)
        layers = chance.randint(stages, 100)
        counts = allocate(layers, stages)
        assert (len(counts), sum(counts)) == (stages, layers)
        assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize(("stages", "wanted"), [(5, None), (2, [1, 1]), (2, [5, -1])])
def test_allocation_that_does_not_fit_is_refused(stages, wanted):
    with pytest.raises(UsageError, match="4"):
        allocate(4, stages, wanted)


def test_every_row_is_in_exactly_one_microbatch():
    for rows in range(1, 12):
        for count in range(1, 7):
            parts = [range(rows)[part] for part in split_rows(rows, count)]
            assert [row for part in parts for row in part] == list(range(rows))
            assert len(parts) == min(rows, count)


@pytest.mark.parametrize(
    ("layers_per_stage", "held"),
    [
        (None, [[0, 1], [2, 3]]),
        ([1, -1], [[0], [1, 2, 3]]),
        ([0, 4], [[], [0, 1, 2, 3]]),
        ([1, 0, 3], [[0], [], [1, 2, 3]]),
        ([2, 2, 0], [[0, 1], [2, 3], []]),
    ],
)
def test_each_rank_holds_only_its_layers(on_ranks, layers_per_stage, held):
    assert on_ranks(len(held), on_each_rank.held_layers, "GPT2LMHeadModel", layers_per_stage) == held


@pytest.mark.parametrize(
    ("class_name", "attention"),
    [
        ("BertForPreTraining", "sdpa"),
        ("T5ForConditionalGeneration", "eager"),
        ("XLNetLMHeadModel", "eager"),
        ("CLIPModel", "sdpa"),
        ("Wav2Vec2ForCTC", "eager"),
    ],
)
def test_losses_and_outputs_are_the_whole_batchs_at_any_size(on_ranks, class_name, attention):
    # The first even split takes one extra micro-batch, to learn which axes run along the rows.
    assert on_ranks(2, on_each_rank.any_batch, class_name, 2, attention) == [[3, 2, 2, 1, 2]] * 2


def test_more_microbatches_than_rows(on_ranks):
    assert on_ranks(3, on_each_rank.any_batch, "GPT2LMHeadModel", 8, "sdpa") == [[5, 4, 5, 1, 4]] * 3


def test_what_crosses_a_cut_does_not_grow_with_depth(on_ranks):
    # The hidden states, and the two embeddings that GPT-2's forward still has names for.
    assert on_ranks(3, on_each_rank.tensors_crossing_each_cut) == [[3], [3], []]


@pytest.mark.parametrize(
    "script",
    [
        on_each_rank.positional_arguments_and_tuples,
        on_each_rank.callers_cache_is_filled_in_place,
        on_each_rank.an_error_reaches_every_rank,
        on_each_rank.rows_that_differ_in_shape_run_whole,
        on_each_rank.different_batches_are_refused,
        on_each_rank.the_first_ranks_weights_win,
        on_each_rank.what_a_forward_pass_writes_into_the_config_comes_back,
        on_each_rank.changes_come_back,
        on_each_rank.conflicting_copies_are_refused,
        on_each_rank.awkward_glue,
        on_each_rank.misuse_is_refused,
    ],
)
def test_script_holds_on_both_ranks(on_ranks, script):
    assert on_ranks(2, script) == [None, None]


def test_dropout_and_layerdrop_agree_between_ranks_seeded_apart(on_ranks):
    first, second = on_ranks(2, on_each_rank.training_mode_agrees_between_ranks)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not torch.equal(first[0], first[1])


def test_ranks_seeded_apart_sample_the_same_tokens(on_ranks):
    first, second = on_ranks(2, on_each_rank.sampling_agrees_between_ranks)
    assert first == second
    assert first[0] != first[1]


@pytest.mark.parametrize("class_name", ["T5ForConditionalGeneration", "HubertForCTC"])
def test_from_pretrained_transformers(on_ranks, save_tiny, class_name):
    assert max(on_ranks(2, on_each_rank.from_a_checkpoint, class_name, str(save_tiny(class_name)))) < 0.65
