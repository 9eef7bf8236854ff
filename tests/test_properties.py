"""Laws that hold for any input. The examples are seeded, and so the same in every run."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from shardparity import Plan
from shardparity.cases.case import Case
from shardparity.cases.sharding import take_shard
from shardparity.cases.spec import ModelSpec, Task
from shardparity.catalog.copying import copy_of
from shardparity.compare.baseline import take_baseline
from shardparity.compare.observation import Measured, Observation
from shardparity.compare.padding import padded_positions
from shardparity.compare.verdict import decide
from shardparity.config.settings import Settings
from shardparity.inputs.batch import Batch
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.pipeline.layout import allocate
from shardparity.parallelizers.builtin.pipeline.microbatches import split_rows
from shardparity.parallelizers.training.microbatches import label_count, pad_to_one_length
from shardparity.system.errors import PlanError
from shardparity.tensors.contents import digest
from shardparity.tensors.messages import dumps

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4)
seeds = st.integers(0, 2**31)


def normal(shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@st.composite
def values(draw):
    """An exact value of any scale, the dtype that it is tested in, and one of its elements."""
    exact = normal(draw(shapes), draw(seeds)) * 10.0 ** draw(st.integers(-12, 3))
    return exact, draw(st.sampled_from([torch.float32, torch.bfloat16])), draw(st.integers(0, exact.numel() - 1))


def verdict(exact, dtype, *twins):
    baseline = take_baseline(lambda kind, _: Observation({"x": Measured(exact.to(kind))}, main="x"), dtype, None, None)
    return decide([baseline] * len(twins), [Observation({"x": Measured(twin)}) for twin in twins])


@seeded
@given(values())
def test_the_plain_run_passes_and_zeros_do_not(value):
    exact, dtype, _ = value
    judged = verdict(exact, dtype, exact.to(dtype))
    assert (judged.outcome, judged.ratio <= 1) == ("pass", True)
    assert verdict(exact, dtype, torch.zeros_like(exact, dtype=dtype)).outcome == "mismatch"


@seeded
@given(values(), st.integers(0, 2), st.sampled_from([0.1, -1, 1e6, torch.nan, torch.inf]))
def test_one_wrong_element_on_any_rank_is_found(value, rank, error):
    exact, dtype, index = value
    twins = [exact.to(dtype) for _ in range(3)]
    twins[rank].view(-1)[index] += error * float(exact.abs().max())
    (finding,) = verdict(exact, dtype, *twins).findings
    assert finding.rank == rank
    assert finding.position == [int(at) for at in torch.unravel_index(torch.tensor(index), exact.shape)]


@seeded
@given(values(), st.integers(-20, -1))
def test_the_ratio_does_not_depend_on_the_scale(value, power):
    exact, dtype, _ = value
    twin = (exact * 1.01).to(dtype)
    scaled = verdict(exact * 2.0**power, dtype, twin * 2.0**power)
    assert scaled.ratio == pytest.approx(verdict(exact, dtype, twin).ratio)


@seeded
@given(values(), st.sampled_from([lambda x: x[None], lambda x: x[1:], lambda x: x.double(), lambda x: x.sum()]))
def test_another_shape_or_dtype_never_passes(value, change):
    exact, dtype, _ = value
    assert verdict(exact, dtype, change(exact.to(dtype))).outcome == "mismatch"


@seeded
@given(st.integers(0, 200), st.lists(st.just(-1) | st.integers(0, 30), min_size=1, max_size=8))
def test_layers_are_placed_once_each_as_asked_or_refused(layers, wanted):
    fixed = sum(count for count in wanted if count >= 0)
    if fixed > layers or (fixed < layers and -1 not in wanted):
        with pytest.raises(PlanError):
            allocate(layers, len(wanted), wanted)
        return
    counts = allocate(layers, len(wanted), wanted)
    assert sum(counts) == layers
    assert [-1 if asked == -1 else count for asked, count in zip(wanted, counts, strict=True)] == wanted
    shared = [count for asked, count in zip(wanted, counts, strict=True) if asked == -1] or [0]
    assert (shared == sorted(shared), max(shared) - min(shared) <= 1) == (True, True)


@seeded
@given(st.integers(1, 200), st.integers(1, 16))
def test_by_default_no_stage_is_empty(layers, stages):
    assume(stages <= layers)
    assert set(allocate(layers, stages)) <= {layers // stages, -(-layers // stages)}


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12, n_head=2, vocab_size=50)).double().eval()


@seeded
@given(st.lists(st.integers(2, 9), min_size=1, max_size=3), st.sampled_from(["left", "right"]), seeds)
def test_padding_changes_no_loss_and_no_count_of_labels(decoder, lengths, side, seed):
    def loss(microbatch):
        mask = microbatch.get("attention_mask", torch.ones_like(microbatch["input_ids"]))
        return decoder(**microbatch, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).loss.item()

    texts = [torch.randint(1, 50, (2, length), generator=torch.Generator().manual_seed(seed)) for length in lengths]
    microbatches = [{"input_ids": ids, "labels": ids} for ids in texts]
    for before, after in zip(microbatches, pad_to_one_length(microbatches, decoder.config, side, True), strict=True):
        assert {tensor.shape for tensor in after.values()} == {(2, max(lengths))}
        assert label_count(after, True) == label_count(before, True)
        assert loss(after) == pytest.approx(loss(before), rel=1e-5)


@seeded
@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5), seeds)
def test_only_what_every_fitting_mask_hides_is_excused(rows, length, target_length, seed):
    source, target = normal((rows, length), seed) > 0, normal((rows, target_length), seed + 1) > 0
    inputs = {
        "input_ids": source,
        "attention_mask": source,
        "decoder_input_ids": target,
        "decoder_attention_mask": target,
    }
    padded = padded_positions(torch.zeros(rows, length, 7), inputs, per_token=False)
    hidden = ~(source | target) if length == target_length else ~source
    assert torch.equal(torch.zeros_like(hidden) if padded is None else padded[..., 0], hidden)


@seeded
@given(st.lists(st.floats(0, 100), min_size=1, max_size=40), st.integers(1, 8), st.randoms(use_true_random=False))
def test_shards_of_cases_are_complete_balanced_and_the_same_in_any_order(seconds, count, chance):
    assume(count <= len(seconds))
    first = Case(ModelSpec("Model", "type", Task.BASE), Plan(pp=2), "forward", {}, Settings())
    cases = [replace(first, options={"number": number}) for number in range(len(seconds))]
    durations = {case.id: each for case, each in zip(cases, seconds, strict=True)}

    def shards(cases):
        return [{case.id for case in take_shard(cases, f"{index + 1}/{count}", durations)[0]} for index in range(count)]

    taken = shards(cases)
    assert sorted(name for shard in taken for name in shard) == sorted(durations)
    loads = [sum(durations[name] for name in shard) for shard in taken]
    assert (all(taken), max(loads) - min(loads) <= max(seconds) + 1e-9) == (True, True)
    assert shards(chance.sample(cases, len(cases))) == taken


@seeded
@given(st.integers(1, 60), st.integers(1, 9))
def test_every_row_goes_to_one_rank_one_replica_and_one_microbatch(rows, parts):
    every, ranks = list(range(rows)), object.__new__(Ranks)
    ranks.size = parts
    chunks = [chunk.tolist() for chunk in torch.arange(rows).chunk(parts)]
    assert [list(ranks.share(rows, rank)) for rank in range(parts)] == chunks + [[]] * (parts - len(chunks))
    microbatches = [every[part] for part in split_rows(rows, parts)]
    assert ([row for each in microbatches for row in each], all(microbatches)) == (every, True)
    batch = Batch({"ids": torch.arange(rows)}, {"labels": -torch.arange(rows)})
    dealt = [batch.dealt(replica, parts).labelled for replica in range(parts)]
    assert sorted(row for each in dealt for row in each["ids"].tolist()) == every
    assert all(torch.equal(each["ids"], -each["labels"]) for each in dealt)


@seeded
@given(st.lists(st.integers(0, 3), max_size=3), st.sampled_from([torch.bool, torch.bfloat16, torch.long, torch.cfloat]))
def test_a_tensor_arrives_as_it_was_sent(shape, dtype):
    tensor = (normal(shape, 0) * 9).to(dtype)
    for sent in (tensor, tensor.transpose(0, -1), tensor.conj()):
        assert digest(pickle.loads(dumps(sent)).resolve_conj()) == digest(sent.resolve_conj())


def test_a_quick_copy_is_a_deep_copy():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Conv1d(1, 1, 1))
    model[2].weight, model[0].log = model[0].weight, []
    model[2].log, model[2].peers, model[2].call = model[0].log, [model[0]], model[1].forward
    copied = copy_of(model)
    assert (copied[2].weight is copied[0].weight, copied[2].log is copied[0].log) == (True, True)
    assert (copied[2].peers[0], copied[2].call.__self__) == (copied[0], copied[1])
    assert str(copied.state_dict()) == str(copy.deepcopy(model).state_dict())
    for own, other in zip(model.modules(), copied.modules(), strict=True):
        assert vars(own).keys() == vars(other).keys()
        assert not any(
            value is vars(other)[name] for name, value in vars(own).items() if isinstance(value, dict | list)
        )
    assert not {each.data_ptr() for each in model.state_dict().values()} & {
        each.data_ptr() for each in copied.state_dict().values()
    }
