"""The memory estimate against measured peaks, and the hollow run that it rests on."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from shardparity import Plan
from shardparity.cases.case import Case
from shardparity.catalog.resolve import resolve
from shardparity.config.settings import Settings
from shardparity.workers.memory import fitted, needed, room_for_a_trace
from shardparity.workers.rehearsal import Rehearsal

LLAMA = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 8}
FLAN = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
T5 = {"decoder_start_token_id": 0}
DINO = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
CHECKS = ("forward", "roundtrip", "gradients", "training", "dropout", "generate", "checkpoint")
# In GiB, from benchmarks/real_weights.py. The configs have the sizes of the checkpoints in docs/measurements.md.
PEAKS = [
    ("GPT2LMHeadModel", {"n_layer": 6}, "pp", (2.98, 1.51, 3.25, 3.86, 3.39, 1.55, 4.31)),
    ("GPT2LMHeadModel", {"n_layer": 6}, "tp", (2.86,)),
    ("GPT2LMHeadModel", {"n_layer": 6}, "fsdp", (2.31, 1.73, 3.44)),
    ("GPT2LMHeadModel", {}, "fsdp", (2.79,)),
    ("T5ForConditionalGeneration", T5, "pp", (1.97, 1.17, 2.01, 2.54, 2.54, 1.36, 2.97)),
    ("BertForMaskedLM", {}, "pp", (2.32, 1.59, 2.89, 3.80, 3.36, None, 4.52)),
    ("BertForMaskedLM", {}, "tp", (2.29, 2.21, 2.81)),
    ("BartForConditionalGeneration", {}, "pp", (6.51, 4.19, 7.13, 10.41, 9.11, 4.23, 13.02)),
    ("ViTForImageClassification", {"num_labels": 1000}, "pp", (1.51, 1.46, 2.79, 3.53, None, None, 4.43)),
    ("Dinov2Model", DINO, "pp", (0.98, 0.85, 1.76)),
    ("Dinov2Model", DINO, "tp", (1.00, None, 1.88)),
    ("WhisperForConditionalGeneration", {}, "pp", (4.17, 2.17, 4.43, 4.70, None, 2.14, 4.48)),
    ("T5ForConditionalGeneration", T5 | FLAN, "fsdp", (2.14, None, 2.52, 2.77)),
    ("DistilBertForSequenceClassification", {}, "dp", (2.59, None, 4.04, 4.40)),
    ("ResNetForImageClassification", {"num_labels": 1000}, "fsdp", (1.70, None, 2.79, 2.95)),
    ("Wav2Vec2ForCTC", {}, "pp", (2.40, 1.80, 5.13, 4.28, 4.03, None, 5.12)),
    ("LlamaForCausalLM", LLAMA | {"num_hidden_layers": 15}, "pp", (8.16, None, 10.75)),
    ("LlamaForCausalLM", LLAMA | {"num_hidden_layers": 20}, "tp", (9.98,)),
]
WITH_FLOAT64 = [
    ("BertForMaskedLM", {}, "tp", (None, None, 5.39)),
    ("GPT2LMHeadModel", {"n_layer": 6}, "tp", (None, None, 5.20, 6.49)),
]


def save_processors(kind, place):
    """They make inputs of about the size that the checkpoint's own make. The saved Llama has none."""
    if kind.startswith(("ViT", "Dinov2", "ResNet")):
        settings = {"image_processor_type": "ViTImageProcessor", "size": 224}
        (place / "preprocessor_config.json").write_text(json.dumps(settings))
        return
    if kind.startswith(("Whisper", "Wav2Vec2")):
        getattr(transformers, kind.partition("For")[0] + "FeatureExtractor")().save_pretrained(place)
    if not kind.startswith(("Llama", "Wav2Vec2")):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(9)}, "8"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\w{1,7}|\S"), "removed", invert=True)
        words.post_processor = tokenizers.processors.TemplateProcessing("$A 2", "$A $B 2", [("2", 2)])
        words.save(str(place / "tokenizer.json"))
        (place / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def without_weights(place, kind, **sizes):
    config = {"model_type": getattr(transformers, kind).config_class.model_type, "architectures": [kind]}
    (place / "config.json").write_text(json.dumps(config | sizes))
    (place / "model.safetensors").touch()
    save_processors(kind, place)
    return resolve(str(place)).specs[0]


def case_of(spec, check="gradients", axis="tp", **settings):
    return Case(spec, Plan(**{axis: 2}), check, {}, Settings(**settings))


@pytest.mark.parametrize(
    ("kind", "sizes", "axis", "peaks", "exact"),
    [
        pytest.param(*row, exact, id=f"{row[0]}-{row[2]}-{exact}")
        for rows, exact in ((PEAKS, "float32"), (WITH_FLOAT64, "float64"))
        for row in rows
    ],
)
def test_the_estimate_is_at_most_a_quarter_above_each_measured_peak(folder, kind, sizes, axis, peaks, exact):
    spec = without_weights(folder, kind, **sizes)
    cases = [(case_of(spec, check, axis), peak * 2**30) for check, peak in zip(CHECKS, peaks, strict=False) if peak]
    rehearsal = Rehearsal(case_of(spec))
    shares = {case.check: needed(case, rehearsal.size(case), getattr(torch, exact), 2) / peak for case, peak in cases}
    assert all(1 <= share <= 1.25 for share in shares.values()), shares


def test_a_diagnosis_takes_only_what_is_left(folder):
    spec = without_weights(folder, "BertForMaskedLM", num_hidden_layers=1)
    case = case_of(spec)
    need = needed(case, Rehearsal(case).size(case), torch.float32, 2) / 2**30
    traces = [10 * room_for_a_trace(case_of(spec, memory=need + spare)) / 2**30 for spare in (1, 100)]
    assert traces == [pytest.approx(1), 5]


def test_an_estimate_that_could_not_count_the_activations_says_so(folder, monkeypatch):
    def forward(*_, **__):
        raise RuntimeError("a kernel that reads its values")

    case = case_of(without_weights(folder, "BertForMaskedLM", num_hidden_layers=1), "forward", memory=100)
    assert fitted([case]) == [case]
    monkeypatch.setattr(transformers.models.bert.modeling_bert.BertOutput, "forward", forward)
    [note] = fitted([case])[0].notes
    assert "counts its weights alone" in note and "a kernel that reads its values" in note


REAL_PEAK = """
import ctypes, re, sys, torch
from shardparity.catalog.build import build
from shardparity.catalog.determinism import for_training
from shardparity.catalog.resolve import resolve
from shardparity.inputs.make import make_batch

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

# With each tensor mapped by itself, the heap has no gaps.
ctypes.CDLL(None).mallopt(-3, 2**16)
torch.set_num_threads(1)
spec = resolve(sys.argv[1]).specs[0]
model = for_training(build(spec).model)
inputs = make_batch(model, spec, rows=3).labelled
for weight in model.parameters():
    weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
for _ in range(2):
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    model(**inputs).loss.backward()
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_hollow_pass_counts_what_a_real_one_takes_at_the_size_that_the_processor_makes(folder):
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 6, "num_attention_heads": 3}
    transformers.Dinov2ForImageClassification(transformers.Dinov2Config(image_size=518, **sizes)).save_pretrained(
        folder
    )
    save_processors("Dinov2", folder)
    real = subprocess.run([sys.executable, "-c", REAL_PEAK, str(folder)], capture_output=True, check=True).stdout
    case = case_of(resolve(str(folder)).specs[0])
    assert Rehearsal(case).size(case).usual.peak == pytest.approx(int(real), rel=0.1)


def highest_memory():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_rehearsal_takes_none_of_the_memory_that_it_counts(folder, request, is_deterministic):
    mode = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]))
    torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
    case = case_of(without_weights(folder, "LlamaForCausalLM", num_hidden_layers=2, vocab_size=128000), "forward")
    Path("/proc/self/clear_refs").write_text("5")
    before, size = highest_memory(), Rehearsal(case).size(case)
    assert min(4 * size.parameters, max(each.peak for each in size.further)) > 2**30
    assert highest_memory() - before < 2**28


@pytest.mark.parametrize(
    "kind",
    [
        "MixtralForCausalLM",
        "LlavaForConditionalGeneration",
        "Qwen3VLForConditionalGeneration",
        "DetrForObjectDetection",
        "MambaForCausalLM",
    ],
)
def test_a_model_whose_code_depends_on_values_is_rehearsed_too(save_tiny, kind):
    spec = resolve(str(save_tiny(kind))).specs[0]
    rehearsal = Rehearsal(case_of(spec))
    sizes = [rehearsal.size(case_of(spec, check, skip_calls=("varied",))) for check in ("forward", "gradients")]
    assert not rehearsal.failures
    assert 0 < sizes[0].usual.peak < sizes[1].usual.peak
