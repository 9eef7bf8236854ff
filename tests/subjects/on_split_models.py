"""Scripts that use tensor-parallel, serialized and sharded models. Every rank runs each, and asserts for itself."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from on_each_rank import assert_same
from shardparity import Plan, UsageError, pipelined_class
from shardparity.catalog.classes import find_class
from shardparity.inputs.make import make_batch
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.tensor.logits import SplitLogits
from trained_apart import split, tiny


def batch_for(model):
    return make_batch(model, find_class(type(model).__name__))


def weights_gather_in_their_own_order(class_name, plan):
    """Returns the names of the weights that are not DTensors."""
    plain = tiny(class_name)
    held = split(plain, **plan).state_dict()
    whole = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in held.items()}
    torch.testing.assert_close(whole, plain.state_dict(), atol=0, rtol=0)
    return [name for name, value in held.items() if not isinstance(value, DTensor)]


def rows_of_the_vocabulary():
    twin = split(tiny("GPT2LMHeadModel"), tp=dist.get_world_size())
    assert twin.lm_head.weight is twin.transformer.wte.weight
    return len(twin.lm_head.weight.to_local())


def widths_that_the_loss_works_on(class_name):
    class Widths(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ in ("_log_softmax", "nll_loss_forward", "exp"):
                widths.add(args[0].shape[-1])
            return func(*args, **(kwargs or {}))

    plain, widths = tiny(class_name), set()
    twin, batch = split(plain, tp=2), batch_for(plain)
    with Widths():
        output = twin(**copy.deepcopy(batch.labelled))
    assert type(output.logits) is torch.Tensor
    assert_same(output.loss, plain(**batch.labelled).loss)
    return sorted(widths)


def split_logits_act_as_whole_ones():
    torch.manual_seed(0)
    ranks, labels, bias = Ranks(dist.group.WORLD), torch.tensor([0, 6, -100, 3, 4, 2]), torch.randn(7)
    entropy = nn.functional.cross_entropy
    uses = [
        lambda x: entropy(x.view(-1, 7), labels),
        lambda x: entropy((x.float() / 2 + bias).tanh().reshape(6, 7), labels, reduction="none"),
        lambda x: entropy(
            x[..., 1:, :].contiguous().view(-1, 7), labels[:4].abs() % 7, reduction="sum", ignore_index=6
        ),
        lambda x: entropy(x.view(-1, 7), labels, label_smoothing=0.1),
        lambda x: entropy(x.view(-1, 7), labels, weight=bias.abs()),
        lambda x: entropy(x.view(-1, 7), torch.full((6, 7), 1 / 7)),
        lambda x: entropy(x.transpose(1, 2), labels.view(2, 3)),
        lambda x: nn.functional.log_softmax(x.transpose(0, 1), dim=-1)[:, 0].sum(-1),
        lambda x: x[..., :5].softmax(-1) * x[0, 1, 2],
        lambda x: x.add_(1) * x,
    ]
    for use in uses:
        whole = (torch.randn(2, 3, 7) * 30).requires_grad_()
        results = []
        for logits in (whole.clone(), SplitLogits.of(ranks.cut(whole, -1).clone(), 7, ranks)):
            result = use(logits).sin().sum()
            results.append((result, *torch.autograd.grad(result, whole)))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def bad_ids_raise_and_the_model_goes_on(plan):
    plain = tiny("BertForMaskedLM")
    twin, ids = split(plain, **plan), batch_for(plain).inputs["input_ids"]
    for wrong in (211, -1):
        with pytest.raises(IndexError):
            twin(ids.clamp(wrong, wrong))
    with pytest.raises(IndexError):
        twin(ids, labels=ids + 211)
    assert_same(twin(ids, labels=ids), plain(ids, labels=ids))
    assert_same(twin.deparallelize()(ids), plain(ids))


def generates_alike(class_name, plan):
    plain = tiny(class_name, attention="sdpa")
    twin, ids = split(plain, **plan), batch_for(plain).inputs["input_ids"][:1, :5]
    for beams in (1, 2):
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": beams}
        assert_same(twin.generate(ids, **options), plain.generate(ids, **options))


def ranks_seeded_apart_act_as_one():
    plain = tiny("GPT2LMHeadModel")
    plain.transformer.h[0].mlp.c_fc.weight.data.add_(dist.get_rank())
    twin, ids = split(plain, tp=2), batch_for(plain).inputs["input_ids"]
    with pytest.raises(UsageError, match="different arguments"):
        twin(ids + dist.get_rank() * (ids == 0))
    torch.manual_seed(dist.get_rank())
    sampled = twin.generate(ids[:1, :4], max_new_tokens=8, do_sample=True)
    dropped = twin.train()(ids, output_hidden_states=True).hidden_states[-1].detach()
    return sampled, dropped, twin.deparallelize().transformer.h[0].mlp.c_fc.weight.detach()


def bigbird_changes_its_attention_while_split():
    plain = tiny("BigBirdModel")
    twin, ids = split(plain, tp=2), batch_for(plain).inputs["input_ids"]
    assert_same(twin(ids[:, :6]), plain(ids[:, :6]))
    assert twin.attention_type == "original_full"
    assert_same(twin.deparallelize()(ids), plain(ids))


def rows_on_this_stage(counts):
    plain = tiny("BartForConditionalGeneration")
    twin = split(plain, pp=len(counts), embedding_slices_per_stage=counts)
    # The decoder's first id is in no argument, so the stages must fetch it on demand.
    ids = torch.arange(100, 110).view(2, 5)
    assert_same(twin(ids, labels=ids), plain(ids, labels=ids))
    assert twin.lm_head.weight is twin.model.shared.weight
    return len(twin.lm_head.weight)


def settings_follow_the_mode():
    plain = tiny("GPT2LMHeadModel")
    twin = pipelined_class(type(plain)).from_transformers(plain, Plan(fsdp=2, inference={"tp": 2}))
    axes = []
    for training in (True, False):
        axes += twin.train(training).parallelize().lm_head.weight.device_mesh.mesh_dim_names
        twin.deparallelize()
    return axes


def the_users_weights_and_their_hooks_survive(plan):
    plain = tiny("GPT2LMHeadModel")
    twin = pipelined_class(type(plain)).from_transformers(plain, plan)
    weights = list(twin.parameters())
    twin.parallelize()(torch.ones(2, 3, dtype=torch.long)).logits.sum().backward()
    assert all(new is old for new, old in zip(twin.deparallelize().parameters(), weights, strict=True))
    assert type(twin) is pipelined_class(type(plain))
    assert_same(copy.deepcopy(twin)(torch.ones(2, 3, dtype=torch.long)), plain(torch.ones(2, 3, dtype=torch.long)))


def gradients_reach_the_arguments(plan):
    plain = tiny("BertModel")
    twin, gradients = split(plain, **plan), []
    for model in (twin, plain):
        torch.manual_seed(0)
        embedded = torch.randn(5, 4, 48, requires_grad=True)
        model(inputs_embeds=embedded * 2).pooler_output.sum().backward()
        gradients.append(embedded.grad)
    assert_same(*gradients)


def reformers_dropout():
    plain = tiny("ReformerModel", hidden_dropout_prob=0.3)
    return split(plain.train(), tp=2)(**batch_for(plain).inputs).last_hidden_state.detach()
