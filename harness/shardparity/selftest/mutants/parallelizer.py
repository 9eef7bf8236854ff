"""A right split by torch alone, with the fault that its options describe. Without options it has none."""

import re
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardparity.selftest.mutants.mutant import Mutant
from shardparity.selftest.mutants.planting import Fault
from shardparity.system.errors import UsageError

_LAYER = re.compile(r"\.layers?\.\d+$")
_INTO_AN_MLP = re.compile(r"\.\d+\.(mlp\.gate_proj|mlp\.up_proj|intermediate\.dense|fc1)$")
_OUT_OF_AN_MLP = re.compile(r"\.\d+\.(mlp\.down_proj|output\.dense|fc2)$")


def split(model: nn.Module, mesh: DeviceMesh | None, **options: Any) -> nn.Module:
    mutant = Mutant.parse(options, "--option") if options else None
    if mesh is None or mesh.mesh_dim_names not in (("tp",), ("fsdp",)):
        raise UsageError("a mutant splits along one axis; give --tp or --fsdp alone")
    (_split_mlps if mesh.mesh_dim_names == ("tp",) else _shard)(model, mesh)
    if mutant and mutant.rank in (None, dist.get_rank()):
        Fault(model, mutant).plant()
    return model


def _split_mlps(model: nn.Module, mesh: DeviceMesh) -> None:
    for name, module in list(model.named_modules()):
        if _INTO_AN_MLP.search(name):
            parallelize_module(module, mesh, ColwiseParallel())
        elif _OUT_OF_AN_MLP.search(name):
            parallelize_module(module, mesh, RowwiseParallel())


def _shard(model: nn.Module, mesh: DeviceMesh) -> None:
    for name, module in list(model.named_modules()):
        if _LAYER.search(name):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
