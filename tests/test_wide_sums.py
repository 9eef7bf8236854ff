"""The run that stands in for float64 where memory is short."""

import pytest
import torch
import transformers

from shardparity import Plan
from shardparity.cases.case import Case
from shardparity.catalog.resolve import resolve
from shardparity.compare.wide_sums import WideSums
from shardparity.config.settings import Settings
from shardparity.workers.memory import needed
from shardparity.workers.rehearsal import Rehearsal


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
    case = Case(spec, Plan(tp=2), "gradients", {}, Settings(skip_calls=("varied",)))
    size = Rehearsal(case).size(case)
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
