"""The memory estimate against measured peaks, and what a run does without where memory is short."""

import pytest
import torch
import transformers

from shardparity import Plan
from shardparity.cases.case import Case
from shardparity.catalog.build import skeleton
from shardparity.catalog.resolve import resolve
from shardparity.compare.wide_sums import WideSums
from shardparity.config.settings import Settings
from shardparity.workers.memory import needed, room_for_a_trace
from shardparity.workers.model_size import Size

LLAMA = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 8}
FLAN = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
CHECKS = ("forward", "roundtrip", "gradients", "training", "dropout", "generate", "checkpoint")
# In GiB, from benchmarks/real_weights.py. The configs have the sizes of the checkpoints in docs/measurements.md.
PEAKS = [
    ("GPT2LMHeadModel", {"n_layer": 6}, "pp", (2.98, 1.51, 3.25, 3.86, 3.39, 1.55, 4.31)),
    ("T5ForConditionalGeneration", {}, "pp", (1.97, 1.17, 2.01, 2.54, 2.54, 1.36, 2.97)),
    ("BertForMaskedLM", {}, "pp", (2.32, 1.59, 2.89, 3.80, 3.36, None, 4.52)),
    ("BertForMaskedLM", {}, "tp", (2.29, 2.21, 2.81)),
    ("BartForConditionalGeneration", {}, "pp", (6.51, 4.19, 7.13, 10.41, 9.11, 4.23, 13.02)),
    ("ViTForImageClassification", {"num_labels": 1000}, "pp", (1.51, 1.46, 2.79, 3.53, None, None, 4.43)),
    ("WhisperForConditionalGeneration", {}, "pp", (4.17, 2.17, 4.43, 4.70, None, 2.14, 4.48)),
    ("T5ForConditionalGeneration", FLAN, "fsdp", (2.14, None, 2.52, 2.77)),
    ("DistilBertForSequenceClassification", {}, "dp", (2.59, None, 4.04, 4.40)),
    ("ResNetForImageClassification", {"num_labels": 1000}, "fsdp", (1.70,)),
    ("Wav2Vec2ForCTC", {}, "pp", (2.40, 1.80, 5.13, 4.28, 4.03, None, 5.12)),
    ("LlamaForCausalLM", LLAMA | {"num_hidden_layers": 15}, "pp", (8.16, None, 10.75)),
    ("LlamaForCausalLM", LLAMA | {"num_hidden_layers": 20}, "tp", (9.98,)),
]


@pytest.fixture
def without_weights(folder):
    def write(kind, **sizes):
        getattr(transformers, kind).config_class(architectures=[kind], **sizes).save_pretrained(folder / "model")
        (folder / "model" / "model.safetensors").touch()
        return resolve("./model").specs[0]

    return write


def estimate(spec, check, axis="tp", exact=torch.float32):
    return needed(Case(spec, Plan(**{axis: 2}), check, {}, Settings()), Size.of(skeleton(spec)), exact, 2) / 2**30


@pytest.mark.parametrize(("kind", "sizes", "axis", "peaks"), PEAKS, ids=[f"{each[0]}-{each[2]}" for each in PEAKS])
def test_the_estimate_is_at_most_a_quarter_above_each_measured_peak(without_weights, kind, sizes, axis, peaks):
    spec = without_weights(kind, **sizes)
    shares = {check: estimate(spec, check, axis) / peak for check, peak in zip(CHECKS, peaks, strict=False) if peak}
    assert all(1 <= share <= 1.25 for share in shares.values()), shares


def test_so_is_that_of_a_float64_run(without_weights):
    assert 1 <= estimate(without_weights("BertForMaskedLM"), "gradients", exact=torch.float64) / 5.39 <= 1.25


def test_a_diagnosis_takes_only_what_is_left(without_weights):
    spec = without_weights("BertForMaskedLM")

    def all_traces(spare):
        settings = Settings(memory=estimate(spec, "gradients") + spare)
        return 10 * room_for_a_trace(Case(spec, Plan(tp=2), "gradients", {}, settings)) / 2**30

    assert (all_traces(1), all_traces(100)) == (pytest.approx(1), 5)


@pytest.fixture
def peaked():
    """One token takes nearly all the probability, so the head's backward pass loses the others' share."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=8192, **sizes)).eval()
    model.get_output_embeddings().weight.data += 0.05 * torch.randn(32)
    model.get_output_embeddings().bias.data[0] = 18
    return model


def test_without_float64_the_error_of_a_long_sum_is_no_mismatch(shardparity, folder, peaked):
    peaked.save_pretrained(folder / "model")
    spec = resolve("./model").specs[0]
    case, size = Case(spec, Plan(tp=2), "gradients", {}, Settings(skip_calls=("varied",))), Size.of(skeleton(spec))
    between = (needed(case, size, torch.float32, 2) + needed(case, size, torch.float64, 2)) / 2 / 2**30
    result = shardparity("check", "./model", "--tp", 2, "--checks", "gradients", "--memory", between).result
    assert result["outcome"] == "pass", result["message"]
    assert "judged against float32" in result["notes"][0]


def test_wide_sums_come_so_near_float64_that_they_add_no_noise_of_their_own(peaked):
    ids = torch.randint(8192, (2, 9))

    def gradients(model):
        return torch.cat(
            [each.flatten() for each in torch.autograd.grad(model(ids, labels=ids).loss, model.parameters())]
        )

    plain = gradients(peaked)
    with WideSums():
        wide = gradients(peaked)
    exact = gradients(peaked.double())
    assert wide.dtype == torch.float32
    assert (wide - exact).norm() < min((plain - exact).norm(), 1e-6 * exact.norm())


def test_wide_sums_keep_a_batch_norms_running_statistics():
    torch.manual_seed(0)
    norms, values = [torch.nn.BatchNorm2d(3), torch.nn.BatchNorm2d(3).double()], 100 + torch.randn(4, 3, 50, 50)
    with WideSums():
        wide = norms[0](values)
    assert torch.equal(wide, norms[1](values.double()).float())
    assert torch.equal(norms[0].running_var, norms[1].running_var.float())


@pytest.mark.parametrize(("left", "right"), [((32, 64), (3, 64, 8)), ((64, 32), (32, 8)), ((3, 8, 64), (64, 32))])
def test_wide_sums_give_each_experts_product_more_exactly(left, right):
    torch.manual_seed(0)
    a, b, ends = torch.randn(left), torch.randn(right), torch.tensor([8, 8, 32], dtype=torch.int32)
    plain = torch._grouped_mm(a, b, ends)
    with WideSums():
        wide = torch._grouped_mm(a, b, ends)
    torch.testing.assert_close(wide, plain)
    assert not torch.equal(wide, plain)
