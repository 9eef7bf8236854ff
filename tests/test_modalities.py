"""Images, sound and labels in their rarer layouts: each must reach the output, and stay with its row."""

from functools import cache

import pytest
import torch
from transformers import BatchEncoding

from shardparity.catalog.build import build
from shardparity.catalog.classes import specs_by_type
from shardparity.inputs.batch import IGNORED, Batch
from shardparity.inputs.make import example_inputs, make_batch

FED = {
    "chameleon": ["pixel_values"],
    "colqwen2": ["pixel_values"],
    "csm": ["input_values"],
    "embedding_gemma2": ["pixel_values", "input_features"],
    "emu3": ["pixel_values"],
    "flava": ["pixel_values"],
    "fuyu": ["pixel_values"],
    "gemma4": ["pixel_values", "input_features"],
    "gemma4_unified": ["pixel_values", "input_features"],
    "glm_image": ["pixel_values"],
    "gradium_phonon_tts": ["audio_prompt_latents"],
    "granite_docling": ["pixel_values"],
    "granite_speech": ["input_features"],
    "granite_speech_plus": ["input_features"],
    "higgs_audio_v2": ["audio_input_ids"],
    "inkling2": ["pixel_values"],
    "inkling2_loop": ["pixel_values"],
    "inkling_mm_model": ["pixel_values", "audio_input_ids"],
    "kosmos-2": ["pixel_values", "input_ids"],
    "kosmos-2.5": ["flattened_patches"],
    "minicpm_ocr": ["pixel_values"],
    "minicpmv4_6": ["pixel_values"],
    "minicpmv4_7": ["pixel_values"],
    "molmo2": ["pixel_values"],
    "molmo3": ["pixel_values"],
    "moss_transcribe_diarize": ["input_features"],
    "musicflamingo": ["input_features"],
    "nemotron_h_omni": ["pixel_values", "input_features"],
    "neomme": ["pixel_values"],
    "phi4_multimodal": ["image_pixel_values", "audio_input_features"],
    "pocket_tts": ["audio_prompt_latents"],
    "pop2piano": ["input_features"],
    "qwen2_audio": ["input_features"],
}
LABELLED = [
    "chameleon",
    "csm",
    "dia",
    "flava",
    "granite_speech5_ctc",
    "higgs_audio_v2",
    "kyutai_speech_to_text",
    "musicgen",
    "musicgen_melody",
    "nllb-moe",
]
EVERY = sorted({*FED, *LABELLED})
QUICK = {"colqwen2", "minicpmv4_6", "molmo2", "musicgen", "qwen2_audio"}


def cases(model_types):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in model_types]


def leading(model_type):
    if model_type not in specs_by_type():
        pytest.skip(f"this transformers has no {model_type}")
    return specs_by_type()[model_type][0]


@cache
def tiny(model_type):
    return build(leading(model_type)).model


def batch_of(model_type, **options):
    return make_batch(tiny(model_type), leading(model_type), **options)


@torch.no_grad()
def answer(model_type, inputs):
    """The main output, with a line for each row."""
    output = tiny(model_type)(**inputs)
    main = next(output[name] for name in ("logits", "last_hidden_state", "embeddings", "itm_logits") if name in output)
    mask = inputs["attention_mask"]
    if main.shape[:2] == mask.shape:
        main = main * mask[..., None]
    return main.reshape(len(mask), -1)


@pytest.mark.parametrize("model_type", cases(FED))
def test_each_rows_output_depends_on_what_it_is_fed(model_type):
    batch = batch_of(model_type)
    assert not batch.lacks
    before, others = answer(model_type, batch.inputs), batch_of(model_type, seed=1).inputs
    for name in FED[model_type]:
        after = answer(model_type, batch.inputs | {name: others[name]})
        assert (after != before).any(1).all(), name


@pytest.mark.parametrize("model_type", cases(LABELLED))
def test_labels_give_a_loss(model_type):
    batch = batch_of(model_type)
    assert not batch.lacks
    assert 0 < tiny(model_type)(**batch.labelled).loss < 1000


@pytest.mark.parametrize("model_type", cases(EVERY))
def test_inputs_go_with_their_rows(model_type):
    batch = batch_of(model_type)
    whole = answer(model_type, batch.inputs)
    for part, expected in (
        (batch.dealt(1, 2), whole[1::2]),
        (batch.dealt(2, 3), whole[2:3]),
        (batch.rolled(1), whole.roll(1, 0)),
    ):
        torch.testing.assert_close(answer(model_type, part.inputs), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", cases(EVERY))
def test_any_number_of_rows_and_any_batch_of_a_stream(model_type):
    model = build(leading(model_type)).model
    for number, rows in enumerate((1, 2, 5, 64, 3)):
        batch = make_batch(model, leading(model_type), rows=rows, number=number)
        assert (batch.rows, batch.lacks) == (rows, ())
        with torch.no_grad():
            loss = model(**batch.labelled).get("loss")
        assert loss is None or loss.isfinite()


def test_a_strip_of_patches_has_rows_without_any_text():
    batch = batch_of("minicpm_ocr_vision")
    assert (batch.rows, batch.dealt(1, 2).rows) == (5, 2)
    assert batch.dealt(1, 2).inputs["pixel_values"].shape[-1] * 5 == batch.inputs["pixel_values"].shape[-1] * 2


def test_a_recipes_labels_follow_the_padding():
    batch = batch_of("musicgen")
    counted = (batch.labels["labels"] != IGNORED).all(2)
    assert not (counted & (batch.inputs["attention_mask"] == 0)).any()
    assert len(set(counted.sum(1).tolist())) > 1


def blind_llava():
    """Its tower runs, and its features are returned beside the logits, but they are the same for every picture."""
    model = build(leading("llava")).model
    torch.nn.init.zeros_(model.model.multi_modal_projector.linear_2.weight)
    return model


def test_a_modality_with_no_effect_counts_as_not_fed():
    batch = make_batch(blind_llava(), leading("llava"))
    assert "pixel_values" not in batch.inputs
    (note,) = batch.lacks
    assert note.startswith("it ran without image inputs")
    assert "does not depend on the image inputs" in note


def test_example_inputs_do_not_depend_on_the_weights():
    assert "pixel_values" in example_inputs(blind_llava(), rows=2)


def test_a_tokenizers_output_among_the_inputs_is_converted():
    given = BatchEncoding({"scores": torch.ones(2)})
    found = Batch({"text": given}).to(torch.device("cpu"), torch.float64).inputs["text"]
    assert (found.scores.dtype, given.scores.dtype) == (torch.float64, torch.float32)
