"""Each derived input does what its name says."""

import re
from functools import cache

import pytest
import torch

from shardparity.cases.case import Case
from shardparity.catalog.build import build
from shardparity.catalog.classes import find_class
from shardparity.catalog.determinism import for_training
from shardparity.config.call_kinds import KINDS
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.inputs import derived
from shardparity.inputs.calls import Calls
from shardparity.inputs.make import make_batch
from shardparity.inputs.ties import has_a_near_tie
from shardparity.workers.checks import varied_calls

LLAMA = "LlamaForCausalLM"
MODELS = [LLAMA, "BertForMultipleChoice", "BartForConditionalGeneration", "ViTModel", "Wav2Vec2ForCTC"]


def calls_of(check, model, spec, batch, replicas=1):
    return Calls(Case(spec, Plan(dp=replicas), check, {}, Settings()), varied_calls(check), model, batch)


@cache
def made(name, check="forward", replicas=1):
    spec = find_class(name)
    model = build(spec).model
    batch = make_batch(model, spec, rows=max(5, 2 * replicas + 1))
    return model, batch, calls_of(check, model, spec, batch, replicas).made


def call_of(kind, name=LLAMA, *more):
    return next(call for call in made(name, *more)[2] if kind in call.kinds)


@torch.no_grad()
def reaches(model, arguments, changed, watched):
    """Whether the first row's token at one place bears on its logits at another."""
    other = arguments["input_ids"].clone()
    other[0, changed] = 100 + other[0, changed] % 7 + 7 * (other[0, changed] < 107)
    first, second = (
        model(**arguments | {"input_ids": ids}).logits[0, watched] for ids in (arguments["input_ids"], other)
    )
    return not torch.equal(first, second)


@pytest.mark.parametrize("check", ["forward", "gradients"])
@pytest.mark.parametrize("name", MODELS)
def test_a_calls_words_are_true_of_its_batch(name, check):
    for call in made(name, check)[2]:
        inputs, words = call.batch.inputs, call.words
        mask, ids = inputs.get("attention_mask"), inputs.get("input_ids", inputs.get("decoder_input_ids"))
        assert call.batch.rows == int(re.match(r"\d+", words.replace("one row", "1"))[0])
        if (length := re.search(r"(\d+)( and \d+)? tokens", words)) and "input_ids" in inputs:
            assert ids.shape[-1] == int(length[1])
        if size := re.search(r"(\d+) by (\d+) pixels", words):
            assert inputs["pixel_values"].shape[-2:] == (int(size[1]), int(size[2]))
        if "no mask" in words:
            assert mask is None
        elif "all ones" in words:
            assert mask.all()
        elif "on the left" in words:
            assert (mask[..., -1].all(), mask[..., 0].all()) == (True, False)
        elif "on the right" in words:
            assert (mask[..., 0].all(), mask[..., -1].all()) == (True, False)
        assert not (", no labels" in words and call.batch.labels)
        assert ("inputs_embeds" in words) == any(key.endswith("inputs_embeds") for key in inputs)
        assert all(kind in KINDS or kind.isidentifier() for kind in call.kinds)


def test_packed_texts_are_kept_apart_in_training():
    model, arguments = for_training(build(find_class(LLAMA)).model), call_of("packed").batch.inputs
    second = int((arguments["position_ids"][0, 1:] == 0).nonzero()) + 1
    assert reaches(model, arguments, second, second + 1)
    assert not reaches(model, arguments, 0, slice(second, None))


def test_the_square_mask_lets_a_prefix_see_ahead_and_nothing_else():
    model, arguments = made(LLAMA)[0], call_of("4d-mask").batch.inputs
    assert (reaches(model, arguments, 2, 0), reaches(model, arguments, 5, 4)) == (True, False)


@torch.no_grad()
def test_tokens_on_a_cache_continue_its_text():
    model, batch, _ = made(LLAMA)
    inputs = batch.rows_at([0]).inputs
    step = derived.continued(inputs, 3)
    cache = model(**inputs, use_cache=True)
    name = next(key for key in cache if key in ("cache", "past_key_values"))
    whole = model(input_ids=torch.cat([inputs["input_ids"], step["input_ids"]], 1)).logits
    torch.testing.assert_close(model(**step, **{name: cache[name]}).logits, whole[:, -3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "highest"), [(LLAMA, 8199), ("BertModel", 511), ("RobertaModel", 509)])
def test_far_positions_reach_the_models_limit(name, highest):
    assert call_of("far-positions", name).batch.inputs["position_ids"].max() == highest


def test_shifted_labels_are_as_many_as_the_models_own_and_not_the_same():
    labelled = call_of("unlabelled", LLAMA, "gradients").batch.labelled
    own, given = labelled["labels"][:, 1:], labelled["shift_labels"]
    assert torch.equal(own >= 0, given[:, :-1] >= 0)
    assert (given[:, -1] < 0).all()
    assert not torch.equal(own, given[:, :-1])


def test_the_halves_of_a_call_have_all_its_variations_between_them():
    spec, (model, batch, _) = find_class(LLAMA), made(LLAMA)
    calls = calls_of("gradients", model, spec, batch, 1)
    call = next(call for call in calls.made if {"frozen", "many-rows"} <= set(call.kinds))
    first, second = (set(half.kinds) - {"few-rows"} for half in calls.halves(call))
    assert (first | second, first & second) == (set(call.kinds), {"frozen", "no-labels"})


@pytest.mark.parametrize(("check", "longest", "most_rows"), [("forward", 2176, 64), ("gradients", 1152, 16)])
def test_a_large_model_gets_every_kind_but_only_two_large_calls(monkeypatch, check, longest, most_rows):
    spec, (model, batch, tiny) = find_class(LLAMA), made(LLAMA, check)
    monkeypatch.setattr("shardparity.inputs.sizes.LARGE_MODEL", 0)
    calls = calls_of(check, model, spec, batch, 1).made
    assert {kind for call in calls for kind in call.kinds} == {kind for call in tiny for kind in call.kinds}
    shapes = [call.batch.inputs.get("input_ids", call.batch.inputs.get("inputs_embeds")).shape[:2] for call in calls]
    large = [shape for shape in shapes if shape.numel() > 64]
    assert (len(large), *map(max, zip(*large, strict=True))) == (2, most_rows, longest)


def test_one_replica_gets_no_labels():
    batch = call_of("unlabelled", LLAMA, "gradients", 2).batch
    assert [bool((batch.dealt(replica, 2).labels["labels"] >= 0).any()) for replica in (0, 1)] == [False, True]


def test_pictures_keep_their_placeholders_in_every_call_and_in_prompts():
    model, batch, calls = made("LlavaForConditionalGeneration")
    count = int((batch.inputs["input_ids"][0] == model.config.image_token_id).sum())
    every = [derived.prompts(batch.inputs, 0), *(call.batch.inputs for call in calls)]
    for inputs in (inputs for inputs in every if "input_ids" in inputs):
        pictures = len(inputs.get("pixel_values", inputs["input_ids"])) // len(inputs["input_ids"])
        assert ((inputs["input_ids"] == model.config.image_token_id).sum(1) == count * pictures).all()
    assert "pixel_values" in every[0]


def test_a_row_gets_two_different_pictures():
    inputs = call_of("several-images", "LlavaForConditionalGeneration").batch.inputs
    assert len(inputs["pixel_values"]) == 2 * len(inputs["input_ids"])
    assert not torch.equal(*inputs["pixel_values"][:2])


@pytest.mark.parametrize("name", ["ViTModel", "LlavaForConditionalGeneration", "Wav2Vec2ForCTC", "WhisperModel"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_picture_or_sound_fits_a_narrow_dtype(name, dtype):
    (values,) = (each for each in made(name)[1].inputs.values() if each.is_floating_point())
    assert (values.to(dtype) != values).float().mean() > 0.5


def test_a_long_call_has_no_near_tie_among_its_experts():
    assert not has_a_near_tie(made("MixtralForCausalLM")[0], call_of("long", "MixtralForCausalLM").batch)
    model, batch, _ = made("MixtralForCausalLM")
    with torch.no_grad():
        gate = model.model.layers[0].mlp.gate.weight
        gate[1:6] = gate[0] * (1 + 1e-6 * torch.arange(1, 6)[:, None])
    assert has_a_near_tie(model, batch)
