"""Evidence of serialized layers: lookups and products that each read one slice of an embedding or a projection.

Slices are recognised by their contents, since a parallelizer may keep them as views or as weights of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardparity.catalog.embedding_and_head import EndLayer, find_ends
from shardparity.config.plan import ENDS, Plan
from shardparity.tensors.mesh import lines_along, place_along

_LOOKUPS = {"embedding", "index_select", "index"}
_PRODUCTS = {"mm", "addmm", "bmm", "matmul", "linear", "convolution"}
_KNOWN_BY = 8


@dataclass(frozen=True)
class Read:
    """One operand of one operation, taken as rows."""

    is_lookup: bool
    start: tuple[float, ...]
    """The first few numbers of its first row."""
    rows: int


@dataclass(eq=False)
class Watch(TorchDispatchMode):
    reads: set[Read] = field(default_factory=set)

    def __post_init__(self) -> None:
        super().__init__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _LOOKUPS | _PRODUCTS:
            for operand in (each._local_tensor if isinstance(each, DTensor) else each for each in args[:3]):
                if type(operand) in (torch.Tensor, nn.Parameter) and operand.ndim > 1 and operand.numel():
                    self.reads.update(Read(name in _LOOKUPS, *way) for way in _ways_to_read(operand.detach(), name))
        return func(*args, **(kwargs or {}))


def _ways_to_read(operand: torch.Tensor, operation: str) -> Iterator[tuple[tuple[float, ...], int]]:
    matrix = operand.flatten(1) if operation == "convolution" else operand[(0,) * (operand.ndim - 2)]
    for rows in (matrix, matrix.T):
        yield tuple(rows[0, :_KNOWN_BY].tolist()), len(rows)


def why_not_serialized(plan: Plan, model: nn.Module, ranks: list[set[Read]]) -> str | None:
    """`model` is the unsplit one. An end that it lacks needs no evidence, as long as it has one that was asked for."""
    asked = [end for end in ENDS if plan.slices(end) > 1]
    ends = find_ends(model) if asked else None
    present = {end: layers for end in asked if ends and (layers := ends.of(end))}
    if asked and not present:
        return f"nothing was serialized: the model has no {' or '.join(asked)}"
    for end, layers in present.items():
        per_stage = plan.slices_per_stage(end)
        for layer in {id(layer.matrix): layer for layer in layers}.values():
            found = _rows_read(layer, ranks)
            if any(layer.rows in rows for rows in found):
                return f"the {end} was not serialized: {layer.path} was computed whole"
            # A table that these inputs do not reach says nothing.
            if any(found) or layer is layers[0]:
                counts = [len(rows) for rows in found]
                if per_stage:
                    too_few = any(count < per_stage[place_along(plan, "pp", rank)] for rank, count in enumerate(counts))
                else:
                    lines = lines_along(plan, "pp") if plan.pp > 1 else [[rank] for rank in range(len(ranks))]
                    too_few = any(max(counts[rank] for rank in line) < plan.slices(end) for line in lines)
                if too_few:
                    return (
                        f"the {end} was not computed in the slices that the plan asks for: the ranks read "
                        f"{', '.join(map(str, counts))} runs of whole rows of {layer.path}"
                    )
    return None


def _rows_read(layer: EndLayer, ranks: list[set[Read]]) -> list[list[int]]:
    """For each rank, the length of every different slice of this layer that it read."""
    starts = {tuple(row) for row in layer.matrix.detach().flatten(1)[:, :_KNOWN_BY].tolist()}
    return [
        [read.rows for read in reads if read.is_lookup == layer.is_table and read.start in starts] for reads in ranks
    ]
