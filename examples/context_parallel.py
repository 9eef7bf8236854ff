"""Context parallelism in zigzag order. Each rank runs a part of the sequence, and returns that part's logits.

shardparity check LlamaForCausalLM --cp 2 --parallelizer context_parallel:split --skip-calls extras
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from transformers import AttentionInterface
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardparity import assert_parity


def split(model, mesh, zigzag_positions=True):
    group, plain_forward = mesh["cp"].get_group(), model.forward

    def places_of(rank, length):
        chunks = torch.arange(length, device=model.device).chunk(2 * group.size())
        return torch.cat([chunks[rank], chunks[-1 - rank]])

    def attend(module, query, key, value, _, scaling, visible, **__):
        key, value = (all_gather_tensor_autograd(each.contiguous(), 2, group) for each in (key, value))
        mixed = F.scaled_dot_product_attention(query, key, value, visible, scale=scaling, enable_gqa=True)
        return mixed.transpose(1, 2), None

    def forward(input_ids, attention_mask=None, position_ids=None, labels=None, shift_labels=None, **others):
        length = input_ids.shape[1]
        own, keys = places_of(group.rank(), length), torch.cat([places_of(r, length) for r in range(group.size())])
        positions = torch.arange(length).to(input_ids)[None] if position_ids is None else position_ids
        if attention_mask is None:
            texts = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
            is_seen = texts[:, own, None] == texts[:, None, keys]
        else:
            is_seen = attention_mask[:, None, keys].bool() | (own[:, None] == keys)
        visible = (is_seen & (keys <= own[:, None]))[:, None]
        positions = positions[:, own] if zigzag_positions else positions.chunk(group.size(), 1)[group.rank()]
        logits = plain_forward(input_ids[:, own], position_ids=positions, use_cache=False, visible=visible).logits
        if labels is None:
            return CausalLMOutputWithPast(logits=logits)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
        total = F.cross_entropy(logits.float().flatten(0, 1), targets[:, own].flatten(), reduction="sum")
        count = others.get("num_items_in_batch", (targets != -100).sum())
        # The ranks' losses are averaged, as their gradients are.
        return CausalLMOutputWithPast(loss=total * group.size() / count, logits=logits)

    def average(gradient):
        dist.all_reduce(gradient := gradient / group.size(), group=group)
        return gradient

    AttentionInterface.register("zigzag", attend)
    model.config._attn_implementation, model.forward = "zigzag", forward
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.register_hook(average)
    return model


split.length_multiple = lambda plan: 2 * plan.cp

if __name__ == "__main__":
    assert_parity("LlamaForCausalLM", split, {"cp": 2}, checks="gradients", skip_calls="extras,long")
