"""Real checkpoints in folders, with their own processors."""

import pytest
import torch
import transformers

from shardparity import UsageError
from shardparity.catalog.build import build
from shardparity.catalog.resolve import checkpoint_reading
from shardparity.config.samples import Samples
from shardparity.inputs.image import draw_images
from shardparity.inputs.make import make_batch
from shardparity.system.files import read_fixture

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "again", "the", "one", "two", "three"]


@pytest.fixture
def bert(save_tiny):
    checkpoint = save_tiny("BertForTokenClassification")
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(checkpoint)
    return checkpoint


def batch_of(checkpoint, **samples):
    spec = checkpoint_reading(str(checkpoint), None).specs[0]
    return make_batch(build(spec).model, spec, samples=Samples.parse(samples, "samples"), rows=3)


def test_the_users_texts_go_through_the_checkpoints_tokenizer(bert, folder):
    (folder / "own.txt").write_text("one two three\ntwo\nthree one\n")
    assert batch_of(bert, text="own.txt").inputs["input_ids"].tolist() == [
        [2, 8, 9, 10, 3],
        [2, 9, 3, 0, 0],
        [0, 2, 10, 8, 3],
    ]


def test_images_go_through_the_checkpoints_processor(save_tiny):
    checkpoint = save_tiny("ViTForImageClassification")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=0.1)
    processor.save_pretrained(checkpoint)
    expected = processor(draw_images(3, 0), return_tensors="pt").pixel_values
    assert torch.equal(batch_of(checkpoint).inputs["pixel_values"], expected)


def test_audio_goes_through_the_checkpoints_extractor(save_tiny):
    checkpoint = save_tiny("Wav2Vec2ForCTC")
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=1000, return_attention_mask=True).save_pretrained(checkpoint)
    assert batch_of(checkpoint).inputs["attention_mask"].sum(1).tolist() == [1500, 1000, 1250]


def test_without_a_tokenizer_inputs_are_made_up_and_samples_are_refused(save_tiny, folder):
    checkpoint = save_tiny("GPT2LMHeadModel")
    assert "no usable tokenizer" in batch_of(checkpoint).notes[0]
    (folder / "own.txt").write_text("one")
    with pytest.raises(UsageError, match="no usable tokenizer"):
        batch_of(checkpoint, text="own.txt")


def test_a_folder_is_checked_with_its_real_weights(shardparity, bert):
    run = shardparity("check", bert, "--checks", "forward,roundtrip")
    assert (run.status, run.outcomes) == (0, ["pass", "pass"])
    assert "is a folder: BertForTokenClassification with its real weights" in run.out


def test_a_head_that_the_checkpoint_lacks_is_the_same_on_every_rank(shardparity, bert):
    run = shardparity("check", bert, "--class", "BertForNextSentencePrediction", "--checks", "forward,roundtrip")
    assert run.outcomes == ["pass", "pass"]
    assert "seeded, since the checkpoint lacks them" in run.out


def test_users_extend_the_pretrained_profile(shardparity, bert, folder):
    (folder / "shardparity.toml").write_text(
        '[[pretrained]]\ncheckpoint = "checkpoint"\nclass = "BertModel"\nplan = { pp = 3 }\n'
        "options = { layers_per_stage = [0, 0, 4] }\n"
    )
    result = shardparity("run", "--profile", "pretrained", "--models", "checkpoint", "--checks", "forward").result
    assert (result["model"], result["plan"], result["outcome"]) == ("BertModel", {"pp": 3}, "pass")
    assert result["evidence"]["rank_bytes"][1] == 0


def test_the_pretrained_profile_starts_with_one_model_of_each_kind():
    assert [row["checkpoint"] for row in read_fixture("pretrained.toml")["pretrained"][:6]] == [
        "distilbert/distilgpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "google/vit-base-patch16-224",
        "facebook/wav2vec2-base-960h",
        "openai/whisper-tiny",
    ]


def test_training_takes_its_dataset_in_order(shardparity, bert, folder):
    (folder / "own.txt").write_text("one\ntwo two\nthree three three\none two three one\n")
    (folder / "shardparity.toml").write_text('[training]\nbatch_size = 2\ndataset = { text = "own.txt" }\n')
    result = shardparity("check", bert, "--checks", "training").result
    assert (result["outcome"], result["variant"]) == ("pass", "batch_size=2,dataset")
    spec, samples = checkpoint_reading(str(bert), None).specs[0], Samples.parse({"text": "own.txt"}, "samples")
    batches = (make_batch(build(spec).model, spec, samples=samples, rows=2, number=number) for number in range(2))
    assert [batch.inputs["attention_mask"].sum(1).tolist() for batch in batches] == [[3, 4], [5, 6]]
