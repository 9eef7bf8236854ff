"""Megatron's layers on plain tensors, as someone would write them without DTensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardparity.parallelizers.builtin.collectives import Ranks


def ranks_of(mesh: DeviceMesh) -> Ranks:
    return Ranks(mesh.get_group())


def part_of(weight: torch.Tensor, mesh: DeviceMesh, axis: int = 0) -> nn.Parameter:
    return nn.Parameter(weight.detach().chunk(mesh.size(), axis)[mesh.get_local_rank()].clone(), weight.requires_grad)


def rows_and_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Size:
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    text: torch.Tensor = next(each for each in given if each is not None)
    return text.shape[:2]


class Column(nn.Module):
    def __init__(self, linear: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight, self.bias = part_of(linear.weight, mesh), part_of(linear.bias, mesh)
        self.enter = ranks_of(mesh).fan_out

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return F.linear(self.enter(states), self.weight, self.bias)


class Row(nn.Module):
    def __init__(self, linear: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight, self.bias = part_of(linear.weight, mesh, 1), linear.bias
        self.leave = ranks_of(mesh).sum

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return torch.add(self.leave(F.linear(states, self.weight)), self.bias)


class RowWithEveryBias(Row):
    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.leave(F.linear(states, self.weight, self.bias))
