"""The trainer and the pipeline's training interface, as a user's script has them."""

import pytest
import torch
from transformers import BertConfig, T5Config

import with_a_trainer
from shardparity import Trainer, Training, UsageError
from shardparity.catalog.classes import find_class
from shardparity.catalog.determinism import for_training
from shardparity.inputs.make import make_batch
from shardparity.parallelizers.training.microbatches import pad_to_one_length
from trained_apart import tiny


def test_gpipe_takes_every_microbatch_forward_before_any_goes_back(on_ranks):
    assert on_ranks(2, with_a_trainer.order_of_work, "gpipe")[1] == ["F2", "F3"] * 4 + ["B3", "B2"] * 4


def test_1f1b_alternates(on_ranks):
    assert on_ranks(2, with_a_trainer.order_of_work, "1f1b")[1] == ["F2", "F3", "B3", "B2"] * 4


@pytest.mark.parametrize(("schedule", "backward_passes"), [("interleaved", 4), ("zero-bubble", 8)])
def test_interleaved_schedules_give_a_rank_two_stages(on_ranks, schedule, backward_passes):
    first, second = on_ranks(2, with_a_trainer.order_of_work, schedule)
    assert (set(first), set(second)) == ({"F0", "F2", "B0", "B2"}, {"F1", "F3", "B1", "B3"})
    assert second.count("B3") == backward_passes


def test_hooks_run_around_a_step_and_every_rank_has_each_loss(on_ranks):
    events = [("before", 0, 3), ("after", 1, False), ("after", 2, False)]
    assert on_ranks(2, with_a_trainer.hooks_and_each_loss) == [events] * 2


def test_each_stage_is_given_its_own_keys(on_ranks):
    assert on_ranks(2, with_a_trainer.each_stage_is_given_its_own_keys) == [None] * 2


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_an_error_in_a_pass_reaches_every_rank(on_ranks, schedule):
    assert on_ranks(2, with_a_trainer.an_error_in_a_pass_reaches_every_rank, schedule) == [None] * 2


@pytest.mark.parametrize(
    ("class_name", "layers"),
    [("GPT2LMHeadModel", [[0, 1], [2, 3]]), ("BartForConditionalGeneration", [[0], [1, 2, 3]])],
)
def test_each_stage_generates_with_a_cache_of_its_own_layers(on_ranks, class_name, layers):
    assert on_ranks(2, with_a_trainer.layers_in_this_stages_cache, class_name) == layers


@pytest.mark.parametrize(("zero", "shares"), [(0, [1, 1]), (1, [1, 0.5]), (2, [0.5, 0.5])])
def test_zero_shares_out_state_and_then_gradients(on_ranks, zero, shares):
    assert on_ranks(2, with_a_trainer.kept_by_each_replica, zero) == [shares] * 2


@pytest.mark.parametrize("plan", [{"pp": 2}, {"tp": 2}, {"fsdp": 2}], ids=str)
def test_a_run_resumes_exactly_and_keeps_its_last_checkpoints(on_ranks, tmp_path, plan):
    assert on_ranks(2, with_a_trainer.resumes_exactly_with_dropout, tmp_path, plan) == [["step-2", "step-3"]] * 2


@pytest.mark.parametrize(
    ("class_name", "plan"),
    [
        ("GPT2LMHeadModel", {"tp": 2}),
        ("MixtralForCausalLM", {"fsdp": 2}),
        ("BartForConditionalGeneration", {"pp": 2, "embedding_slices_per_stage": [0, 2]}),
    ],
)
def test_a_split_model_saves_as_the_plain_one(on_ranks, tmp_path, class_name, plan):
    assert on_ranks(2, with_a_trainer.saves_while_split, class_name, tmp_path, plan) == [[class_name]] * 2


def test_a_trainer_that_would_not_train_is_refused(on_ranks):
    assert on_ranks(2, with_a_trainer.a_trainer_that_would_not_train_is_refused) == [None] * 2


def test_a_background_save_completes_by_itself(on_ranks, tmp_path):
    assert on_ranks(2, with_a_trainer.a_background_save_completes_by_itself, tmp_path) == [True] * 2


def test_bad_folders_are_refused(on_ranks, tmp_path):
    assert on_ranks(2, with_a_trainer.bad_folders_are_refused, tmp_path) == [None] * 2


@pytest.mark.parametrize("plan", [{"dp": 2}, {"tp": 2}], ids=str)
def test_one_differing_element_is_taken_from_the_first_rank(on_ranks, plan):
    assert on_ranks(2, with_a_trainer.a_new_tokens_row_is_the_first_ranks, plan) == [None] * 2


@pytest.mark.parametrize(
    "class_name", ["GPT2LMHeadModel", "BertForMaskedLM", "BertForQuestionAnswering", "T5ForConditionalGeneration"]
)
def test_microbatches_with_unequal_label_counts_give_the_whole_batchs_gradients(class_name):
    whole, cut = (for_training(tiny(class_name)) for _ in range(2))
    batch = make_batch(whole, find_class(class_name))
    loss = whole(**batch.labelled).loss
    loss.backward()
    # The last of the five questions has no answer, so its micro-batch has no labels.
    assert Trainer(cut).backward([batch.dealt(row, 5).labelled for row in range(5)]).mean == pytest.approx(loss.item())
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (cut, whole)))


def test_each_key_is_padded_with_its_own_value_on_its_own_side():
    def row(*values):
        return torch.tensor([values])

    def padded(short, config, side):
        long = {name: value.repeat(1, 2) for name, value in short.items()}
        return {
            name: value[0].tolist() for name, value in pad_to_one_length([short, long], config, side, False)[0].items()
        }

    text = {"input_ids": row(5), "token_type_ids": row(1), "labels": row(5)}
    assert padded(text, BertConfig(pad_token_id=9), "right") == {
        "input_ids": [5, 9],
        "token_type_ids": [1, 0],
        "labels": [5, -100],
        "attention_mask": [1, 0],
    }
    pair = {"input_ids": row(5), "attention_mask": row(1), "decoder_input_ids": row(3), "labels": row(4)}
    assert padded(pair, T5Config(pad_token_id=9), "left") == {
        "input_ids": [9, 5],
        "attention_mask": [0, 1],
        "decoder_input_ids": [3, 9],
        "labels": [4, -100],
    }


@pytest.mark.parametrize(
    ("class_name", "side"),
    [
        ("LlamaForCausalLM", "left"),
        ("BertForMultipleChoice", "right"),
        ("BertForTokenClassification", "right"),
        ("T5ForConditionalGeneration", "left"),
    ],
)
def test_padding_leaves_each_loss_as_it_was(class_name, side):
    model = for_training(tiny(class_name))
    batches = [make_batch(model, find_class(class_name), number=number).labelled for number in range(3)]
    plain, padded = (Trainer(model, training={"pad": pad}).evaluate(batches) for pad in (None, side))
    assert padded.microbatches == pytest.approx(plain.microbatches, rel=1e-5)


def test_the_learning_rate_warms_up_and_decays():
    def rates(schedule):
        training = Training(learning_rate=1, steps=5, warmup_steps=1, lr_schedule=schedule)
        return [round(training.rate_at(step), 2) for step in range(5)]

    assert rates("constant") == [0.5, 1, 1, 1, 1]
    assert rates("linear") == [0.5, 1, 0.75, 0.5, 0.25]
    assert rates("cosine") == [0.5, 1, 0.85, 0.5, 0.15]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"training": {"zero": 1}}, "dp above 1"),
        ({"training": {"stepz": 1}}, "'steps'"),
        ({"precision": "bf16"}, "give"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        Trainer(torch.nn.Linear(2, 2), **settings)
