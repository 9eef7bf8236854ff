"""DeepSpeed's Ulysses attention on a transformers model, with the slicing that its data loader would do."""

from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

SDPA = ALL_ATTENTION_FUNCTIONS["sdpa"]


def split(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    group, plain_forward = mesh["cp"].get_group(), model.forward
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is SDPA:
        deepspeed.init_distributed(dist.get_backend())
        UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", group.size(), micro_batch_size=1)
    [attention] = (cell.cell_contents for cell in ALL_ATTENTION_FUNCTIONS["sdpa"].__closure__ if _is_attention(cell))

    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.chunk(group.size(), 1)[group.rank()].contiguous()

    def forward(input_ids: Tensor, labels: Tensor | None = None, **others: Any) -> CausalLMOutputWithPast:
        _expect_rows(attention, len(input_ids))
        positions = others.get("position_ids", torch.arange(input_ids.shape[1]).to(input_ids)).expand_as(input_ids)
        mask = others.get("attention_mask")
        logits = plain_forward(own(input_ids), own(mask), own(positions), use_cache=False).logits
        if labels is None:
            return CausalLMOutputWithPast(logits=logits)
        targets = others.get("shift_labels", F.pad(labels[:, 1:], (0, 1), value=-100))
        total = F.cross_entropy(logits.float().flatten(0, 1), own(targets).flatten(), reduction="sum")
        count = others.get("num_items_in_batch", (targets != -100).sum())
        return CausalLMOutputWithPast(loss=total * group.size() / count, logits=logits)

    def average(gradient: Tensor) -> Tensor:
        dist.all_reduce(gradient := gradient / group.size(), group=group)
        return gradient

    model.forward = forward
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.register_hook(average)
    return model


split.length_multiple = lambda plan: plan.cp


def _expect_rows(attention: UlyssesSPAttentionHF, rows: int) -> None:
    """DeepSpeed takes the number of rows once, but the calls differ in it."""
    attention.batch_size = rows
    for name in ("required_query_shape", "required_key_value_shape", "required_context_shape"):
        length, _, *rest = getattr(attention, name)
        setattr(attention, name, torch.Size([length, rows, *rest]))


def _is_attention(cell: Any) -> bool:
    return isinstance(cell.cell_contents, UlyssesSPAttentionHF)
