"""Scripts that use the pipelined classes as a user would. Every rank runs each, and asserts for itself."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_gather_into_tensor_coalesced
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import DynamicCache

from shardparity import ParityWarning, Plan, UsageError, pipelined_class
from shardparity.catalog.build import build
from shardparity.catalog.classes import find_class
from shardparity.compat import cache_argument
from shardparity.inputs.make import make_batch
from shardparity.parallelizers.builtin.pipeline.stage import TapeStage
from shardparity.tensors.flattening import flatten
from shardparity.workers.staging import stage_through_host


def pair(class_name, attention=None, **plan):
    spec = find_class(class_name)
    plain = build(spec, attention=attention).model
    twin = pipelined_class(type(plain)).from_transformers(plain, Plan(pp=dist.get_world_size(), **plan))
    assert twin.parallelize() is twin
    return plain, twin, make_batch(plain, spec)


def assert_same(actual, expected):
    actual, expected = dict(flatten(actual)), dict(flatten(expected))
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(actual[name], value, atol=2e-5, rtol=1e-4, msg=name)
        else:
            assert actual[name] == value, name


def held_layers(class_name, layers_per_stage):
    plain, twin, batch = pair(class_name, layers_per_stage=layers_per_stage)
    assert_same(twin(**batch.labelled), plain(**batch.labelled))
    assert twin.state_dict().keys() < plain.state_dict().keys()
    return sorted({int(name.split(".")[2]) for name, _ in twin.named_parameters() if ".h." in name})


def positional_arguments_and_tuples():
    plain, twin, batch = pair("BertForSequenceClassification")
    ids, mask, types = (batch.inputs[name] for name in ("input_ids", "attention_mask", "token_type_ids"))
    assert_same(twin(ids, mask, types), plain(ids, mask, types))
    assert_same(twin(ids, mask, return_dict=False), plain(ids, mask, return_dict=False))
    assert_same(twin(ids[:, :4]), plain(ids[:, :4]))
    embedded = plain.get_input_embeddings()(ids).detach()
    assert_same(twin(inputs_embeds=embedded), plain(inputs_embeds=embedded))
    with torch.inference_mode():
        assert_same(twin(ids.clone(), mask), plain(ids, mask))


def any_batch(class_name, microbatches, attention):
    """Returns how many micro-batches went through the schedule for each size of batch."""
    plain, twin, batch = pair(class_name, attention, microbatches=microbatches)
    counts, run = [], TapeStage.run

    def counting(stage, work):
        counts.append(0)
        return run(stage, lambda *args: (counts.__setitem__(-1, counts[-1] + 1), work(*args))[1])

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(TapeStage, "run", counting)
        warnings.simplefilter("error", ParityWarning)
        for rows in ([0, 1, 2, 3], [1, 2, 3, 4], [0, 1, 2, 3, 4], [2], [1, 1, 1, 1]):
            inputs = {name: value[rows] if torch.is_tensor(value) else value for name, value in batch.labelled.items()}
            assert_same(twin(**inputs, output_hidden_states=True), plain(**inputs, output_hidden_states=True))
    return counts


def callers_cache_is_filled_in_place():
    plain, twin, batch = pair("GPT2LMHeadModel")
    ids, name = batch.inputs["input_ids"], cache_argument(plain)
    caches = [DynamicCache(config=plain.config) for _ in range(2)]
    for step in (ids[:, :5], ids[:, 5:6], ids[:, 6:9]):
        expected, actual = plain(step, **{name: caches[0]}), twin(step, **{name: caches[1]})
        assert actual[name] is caches[1]
        assert_same(actual, expected)
    assert caches[1].get_seq_length() == 9


def tensors_crossing_each_cut():
    _, twin, batch = pair("GPT2LMHeadModel", microbatches=1)
    sent, transfers = [], TapeStage._transfers

    def counting(stage, operation, parcel, peer):
        sent.extend([len(parcel.payload)] if operation is dist.isend else [])
        return transfers(stage, operation, parcel, peer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TapeStage, "_transfers", counting)
        twin(batch.inputs["input_ids"], use_cache=False)
    return sent


def an_error_reaches_every_rank():
    plain, twin, batch = pair("BertForMaskedLM")
    ids = batch.inputs["input_ids"]
    with pytest.raises(IndexError):
        twin(ids + 10_000)
    with pytest.raises(ValueError, match="batch_size"):
        twin(ids, labels=ids[:, :3].contiguous())
    # The failed call must leave the ranks agreed on whether an even split needs its extra micro-batch.
    assert_same(twin(ids[:4], labels=ids[:4]), plain(ids[:4], labels=ids[:4]))
    assert_same(twin(ids), plain(ids))


def rows_that_differ_in_shape_run_whole():
    plain, twin, batch = pair("LongformerModel")
    inputs = batch.inputs | {"output_attentions": True}
    inputs["global_attention_mask"][0, 5:8] = 1
    with pytest.warns(ParityWarning, match="one micro-batch"):
        assert_same(twin(**inputs), plain(**inputs))


def training_mode_agrees_between_ranks():
    _, twin, batch = pair("BartModel")
    twin.decoder.layerdrop = 0.5
    torch.manual_seed(dist.get_rank())
    return [twin.train()(**batch.inputs, use_cache=False).last_hidden_state for _ in range(3)]


def sampling_agrees_between_ranks():
    plain, twin, batch = pair("GPT2LMHeadModel")
    ids = batch.inputs["input_ids"][:1, :4]
    assert_same(twin.generate(ids, max_new_tokens=4), plain.generate(ids, max_new_tokens=4))
    torch.manual_seed(dist.get_rank())
    return [twin.generate(ids, max_new_tokens=8, do_sample=True).tolist() for _ in range(2)]


def different_batches_are_refused():
    _, twin, batch = pair("GPT2LMHeadModel")
    with pytest.raises(UsageError, match="different arguments"):
        twin(batch.inputs["input_ids"] + dist.get_rank())
    with pytest.raises(UsageError, match="different arguments"):
        twin(batch.inputs["input_ids"][: 1 + dist.get_rank()])


def the_first_ranks_weights_win():
    spec = find_class("GPT2LMHeadModel")
    own, first = build(spec, seed=dist.get_rank()).model, build(spec).model
    twin = pipelined_class(type(own)).from_transformers(own, Plan(pp=2)).parallelize()
    ids = torch.arange(8).view(2, 4)
    assert_same(twin(ids), first(ids))


def what_a_forward_pass_writes_into_the_config_comes_back():
    _, twin, batch = pair("BertForSequenceClassification")
    twin(**batch.labelled)
    assert twin.deparallelize().config.problem_type == "single_label_classification"


def changes_come_back():
    plain, twin, _ = pair("BertForMaskedLM")
    plain, rank = copy.deepcopy(plain), dist.get_rank()
    for model in (plain, twin):
        # One rank alone changes a weight that only it holds, its copy of a tied weight, and a buffer.
        if rank == 1 or model is plain:
            model.bert.encoder.layer[3].output.dense.weight.data.add_(1)
            model.bert.encoder.layer[3].output.dense.bias.requires_grad_(False)
            model.cls.predictions.decoder.weight.data.mul_(3)
            model.bert.embeddings.token_type_ids.fill_(1)
    assert twin.deparallelize() is twin
    torch.testing.assert_close(dict(twin.named_parameters()), dict(plain.named_parameters()), atol=0, rtol=0)
    torch.testing.assert_close(dict(twin.named_buffers()), dict(plain.named_buffers()), atol=0, rtol=0)
    assert twin.cls.predictions.decoder.weight is twin.bert.embeddings.word_embeddings.weight
    assert not twin.bert.encoder.layer[3].output.dense.bias.requires_grad


def conflicting_copies_are_refused():
    _, twin, _ = pair("GPT2LMHeadModel")
    twin.lm_head.weight.data.fill_(dist.get_rank())
    with pytest.raises(UsageError, match=r"copies of transformer\.wte\.weight"):
        twin.deparallelize()
    twin.lm_head.weight.data.fill_(7)
    assert twin.deparallelize().transformer.wte.weight.eq(7).all()


def misuse_is_refused():
    plain, twin, _ = pair("T5ForConditionalGeneration")
    with pytest.raises(UsageError, match="already split"):
        twin.parallelize()
    with pytest.raises(UsageError, match="deparallelize"):
        copy.deepcopy(twin)
    other_stages = twin.decoder.block[3] if dist.get_rank() == 0 else twin.encoder.block[0]
    with pytest.raises(RuntimeError, match="on another stage"):
        other_stages(torch.zeros(1, 1, 48))
    with pytest.raises(UsageError, match="needs 3 ranks and there are 2"):
        type(twin).from_transformers(plain, {"pp": 3}).parallelize()
    with pytest.raises(UsageError, match="did you mean 'microbatches'"):
        twin.deparallelize().parallelize(micro_batches=2)


def from_a_checkpoint(class_name, folder):
    plain, _, batch = pair(class_name)
    twin = pipelined_class(type(plain)).from_pretrained_transformers(folder, Plan(pp=2), attn_implementation="eager")
    assert_same(twin.parallelize()(**batch.labelled), plain(**batch.labelled))
    return sum(weight.numel() for weight in twin.parameters()) / plain.num_parameters()


class InPlace(nn.Module):
    """Glue that writes into a block's output, reads a weight, detaches, and branches on a value."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, ids):
        states, memory = self.table(ids), None
        for block in self.blocks:
            states = block(states)
            states *= 1.5
            memory = states.detach()[:, :1] + 0 if memory is None else memory
            if states.isfinite().all():
                states = states.tanh()
        return (states + memory) @ self.table.weight.T


def awkward_glue():
    torch.manual_seed(0)
    plain, ids = InPlace().eval(), torch.randint(9, (5, 3))
    twin = pipelined_class(InPlace).from_transformers(plain, Plan(pp=2, microbatches=2))
    with pytest.raises(UsageError, match="example_inputs"):
        twin.parallelize()
    twin.example_inputs = {"ids": ids}
    assert_same(twin.parallelize()(ids), plain(ids))


def collectives(staged):
    """The CPU's autograd key stands in for an accelerator's."""
    if staged:
        stage_through_host("cpu", "AutogradCPU")
    rank = torch.distributed.get_rank()
    total, received = torch.full([2], rank + 1.0), torch.zeros(2)
    torch.distributed.all_reduce(total)
    for work in [torch.distributed.irecv(received, 1 - rank), torch.distributed.isend(total, 1 - rank)]:
        work.wait()
    torch.manual_seed(0)
    sharded, copied = fully_shard(torch.nn.Linear(4, 4)), DistributedDataParallel(torch.nn.Linear(4, 4))
    for model in (sharded, copied):
        model(torch.full([1, 4], float(rank))).sum().backward()
    gradients = [sharded.weight.grad.full_tensor().tolist(), copied.module.weight.grad.tolist()]
    return {"received": received.tolist(), "gradients": gradients}


def gathers():
    """What DTensors and a coalesced call gather, and how many plain gathers that took."""
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    layouts = ((torch.arange(3), 0), (torch.arange(4).view(2, 2), 1), (torch.arange(0), 0))
    tensors = [distribute_tensor(whole, mesh, [Shard(axis)], src_data_rank=None) for whole, axis in layouts]
    with torch.profiler.profile() as profile:
        wholes = [tensor.full_tensor() for tensor in tensors]
        wholes += all_gather_into_tensor_coalesced([torch.full(shape, rank) for shape in ((1,), (1, 2))], mesh)
    return [whole.tolist() for whole in wholes], [each.name for each in profile.events()].count(
        "c10d::_allgather_base_"
    )
