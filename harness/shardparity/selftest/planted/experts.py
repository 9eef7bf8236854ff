"""A mixture of experts, with its experts shared out among the ranks or with replicas of it."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh

from shardparity.selftest.planted.layers import part_of, ranks_of, rows_and_tokens


def split(model: Any, mesh: DeviceMesh, sums_routing_gradients: bool = True) -> Any:
    ranks = ranks_of(mesh)

    def own_experts(experts: Any, states: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        states, weights = ranks.fan_out(states), ranks.fan_out(weights) if sums_routing_gradients else weights
        total, count = torch.zeros_like(states), len(experts.down_proj)
        for expert in range(count):
            share = (weights * (choices == mesh.get_local_rank() * count + expert)).sum(-1, keepdim=True)
            gate, up = F.linear(states, experts.gate_up_proj[expert]).chunk(2, -1)
            total = total + share * F.linear(experts.act_fn(gate) * up, experts.down_proj[expert])
        return ranks.sum(total)

    for experts in (block.experts for block in _blocks(model)):
        experts.gate_up_proj, experts.down_proj = part_of(experts.gate_up_proj, mesh), part_of(experts.down_proj, mesh)
        experts.forward = partial(own_experts, experts)
    return model


def _blocks(model: Any) -> list[Any]:
    return [layer.mlp for layer in model.model.layers]


def shared_expert_summed(model: Any, mesh: DeviceMesh) -> Any:
    for block in _blocks(model):
        block.shared_expert.register_forward_hook(lambda _, args, states: ranks_of(mesh).sum(states))
    return split(model, mesh)


def routing_gradients_stay_local(model: Any, mesh: DeviceMesh) -> Any:
    return split(model, mesh, sums_routing_gradients=False)


def expert_gradients_doubled(model: Any, mesh: DeviceMesh) -> Any:
    for weight in (weight for block in _blocks(split(model, mesh)) for weight in block.experts.parameters()):
        if weight.requires_grad:
            weight.register_hook(lambda gradient: gradient * mesh.size())
    return model


def replicate(model: Any, mesh: DeviceMesh, skips_unused: bool = False) -> Any:
    """Each expert's gradient is averaged by itself, as where the experts are separate modules."""

    def averaged(is_expert: bool, gradient: torch.Tensor) -> torch.Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        for part in gradient if is_expert else [gradient]:
            if part.any() or not (is_expert and skips_unused):
                dist.all_reduce(part, group=mesh.get_group())
        return gradient / mesh.size()

    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_hook(partial(averaged, ".experts." in name))
    return model


def unused_expert_not_reduced(model: Any, mesh: DeviceMesh) -> Any:
    return replicate(model, mesh, skips_unused=True)


def router_loss_by_own_tokens(model: Any, mesh: DeviceMesh) -> Any:
    def reweigh(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if getattr(output, "aux_loss", None) is not None and output.loss is not None:
            own = output.loss.new_tensor(rows_and_tokens(args, kwargs).numel())
            excess = own * mesh.size() / ranks_of(mesh).reduce(own.clone()) - 1
            # As in the report, the loss that is shown stays right.
            output.loss = output.loss + model.router_aux_loss_coef * excess * (
                output.aux_loss - output.aux_loss.detach()
            )

    model.register_forward_hook(reweigh, with_kwargs=True)
    return replicate(model, mesh)
