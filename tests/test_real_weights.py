"""What keeps real weights cheap: copies that map one file, runs that are added as they are needed, and the progress."""

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from shardparity.cases.progress import Passes, count_a_pass, expect_runs
from shardparity.catalog.copying import copy_of
from shardparity.compare.noise import nudge
from shardparity.compare.observation import condensed_by_token
from shardparity.config.call_kinds import unkeyed
from shardparity.config.settings import Settings
from shardparity.inputs.batch import Batch
from shardparity.inputs.calls import Call
from shardparity.inputs.sizes import LARGE_MODEL
from shardparity.run.session import Session
from shardparity.tensors.mapping import free_copy, map_for_now, map_weights, own_weights
from shardparity.tensors.messages import pickled
from shardparity.workers.lasting_changes import LastingChanges
from shardparity.workers.reference_runs import Reference


@pytest.fixture
def mapped(tmp_path):
    layer = nn.Linear(512, 512)
    values = layer.weight.detach().clone()
    map_weights(layer, tmp_path)
    return layer, values


def test_copies_of_a_mapped_weight_are_apart(mapped):
    layer, values = mapped
    copy = copy_of(layer)
    assert free_copy(copy.weight) is not None
    copy.weight.data[7, 7] += 1
    assert torch.equal(layer.weight, values)
    assert torch.equal(copy_of(layer).weight, values)


def test_a_change_that_autograd_cannot_see_is_copied_and_kept(mapped):
    layer, values = mapped
    layer.weight.data[300, 5] = values[300, 5] = 9
    assert torch.equal(copy_of(layer).weight, values)
    assert torch.equal(layer.weight, values)


def test_another_models_file_is_not_taken(mapped, tmp_path):
    other = nn.Linear(512, 512)
    values = other.weight.detach().clone()
    map_weights(other, tmp_path)
    assert torch.equal(other.weight, values)


def test_weights_stay_in_memory_where_no_file_can_be_written(tmp_path):
    layer = nn.Linear(512, 512)
    values = layer.weight.detach().clone()
    map_weights(layer, tmp_path / "absent")
    assert (torch.equal(layer.weight, values), free_copy(layer.weight)) == (True, None)


def test_a_third_party_gets_storage_that_it_can_free(mapped):
    own_weights(mapped[0])
    assert mapped[0].weight.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_weight_is_nudged_to_its_neighbours(dtype):
    layer = nn.Linear(1024, 600, dtype=dtype)
    layer.weight.data[0] = 0
    before = layer.weight.detach().clone()
    nudge(layer, 0)
    is_up, is_down = (layer.weight == torch.nextafter(before, target) for target in (before * 2, before * 0))
    assert (is_up | is_down).all()
    assert 0.49 < (is_up & ~is_down).float().mean() < 0.51


@pytest.mark.parametrize(
    ("split", "checks", "outcome"),
    [("dtensor_mlp", "forward,training,checkpoint", "pass"), ("half_precision_reduce", "forward", "mismatch")],
)
def test_a_checkpoint_gets_as_many_runs_as_its_verdict_needs(shardparity, save_tiny, split, checks, outcome):
    """The wrong split is off by too little to be failed without the float64 run."""
    folder = save_tiny("BertModel", vocab_size=2000)
    words = ("--tp", 2, "--checks", checks, "--parallelizer", f"splits:{split}")
    assert set(shardparity("check", folder, *words).outcomes) == {outcome}


@pytest.mark.parametrize(("wrong_from", "outcome"), [(1024, "mismatch"), (4096, "pass")])
def test_a_large_checkpoint_gets_a_long_text(shardparity, folder, wrong_from, outcome):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8000, max_position_embeddings=4096, **sizes))
    assert model.num_parameters() > LARGE_MODEL
    model.save_pretrained(folder / "large")
    words = ("--tp", 2, "--checks", "forward", "--parallelizer", "splits:in_chunks", "--option", f"size={wrong_from}")
    assert shardparity("check", folder / "large", *words, varied=True).outcomes == [outcome]


def test_long_logits_are_condensed_and_one_wrong_logit_shows_beside_a_mask():
    logits = torch.randn(1, 300, 30_000, generator=torch.Generator().manual_seed(0))
    logits[..., 5] = -torch.inf
    wrong = logits.clone()
    wrong[0, 200, 7] += 0.1
    difference = condensed_by_token(wrong) - condensed_by_token(logits)
    assert (difference.shape, difference.abs().amax(-1).gt(1e-4).nonzero().tolist()) == ((1, 300, 4), [[0, 200]])


def test_only_the_latest_changed_weights_stay_on_disk(mapped, tmp_path):
    for seed in range(2):
        layer = copy_of(mapped[0])
        nudge(layer, seed)
        map_for_now(layer, tmp_path)
    assert torch.equal(free_copy(layer.weight), layer.weight)
    assert sum(each.is_file() for each in tmp_path.rglob("*")) == 2


def test_the_time_left_is_known_after_the_first_run(tmp_path):
    for _ in range(4):
        count_a_pass(tmp_path, "the unsplit model")
    assert Passes.read(tmp_path).words(40) == "the unsplit model, pass 4"
    expect_runs(tmp_path, 2)
    count_a_pass(tmp_path, "the ranks")
    assert Passes.read(tmp_path).words(50) == "the ranks, pass 5 of 8, about 30 s left"


@pytest.mark.parametrize(
    ("wanted", "needless"),
    [
        ([], {"a", "b", "one token on the cache of b", "trains", "c"}),
        (["one token on the cache of b"], {"a", "trains", "c"}),
        (["c"], {"a", "b", "one token on the cache of b"}),
    ],
)
def test_a_further_run_keeps_the_calls_that_bear_on_those_in_doubt(wanted, needless):
    changes, norm = LastingChanges(), nn.BatchNorm1d(3)
    changes.after_split(norm)
    for words in ("a", "b", "one token on the cache of b", "trains", "c"):
        changes.before_call(Call(words, Batch({})))
        norm.train(words == "trains")(torch.randn(4, 3))
        changes.before_call(None)
    assert changes.needless(wanted) == needless


def test_further_runs_change_the_noise_of_the_calls_in_doubt_and_lose_no_value(save_tiny):
    folder = save_tiny("GPT2LMHeadModel")
    with Session(Settings(models=[str(folder)], checks=("generate",))) as session:
        case = session.select().cases[0]
    reference = Reference(case)
    first = reference.runs(case).baselines[0]
    doubtful, clear = [key for key in first.standards if first.observation.calls[unkeyed(key)[1]]][:2]
    for runs in reference.more_runs(case, lambda _: {unkeyed(doubtful)[1]}):
        later = runs.baselines[0]
        assert list(later.observation.values) == list(first.observation.values)
        assert later.standards[clear] is first.standards[clear]
    assert later.standards[doubtful].noise > first.standards[doubtful].noise


def test_a_message_travels_as_a_file_where_one_can_be_written(tmp_path):
    values = torch.randn(5)
    sent = [pickled(values, path) for path in (tmp_path / "report", tmp_path / "absent" / "report")]
    assert [isinstance(each.data, bytes) for each in sent] == [False, True]
    assert all(torch.equal(each.load(), values) for each in sent)
