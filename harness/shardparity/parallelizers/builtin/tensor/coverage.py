"""Says what a tensor split does to a model, without making it."""

import re
from collections.abc import Iterator

from torch import nn

from shardparity.cases.coverage import TensorCoverage
from shardparity.catalog.embedding_and_head import Slot, find_ends
from shardparity.catalog.units import find_units
from shardparity.parallelizers.builtin.tensor.tensor import TensorSplit

_ROUTER = "every rank must choose the same experts"
_UNKNOWN = "no policy fits it"


def coverage_of(model: nn.Module) -> TensorCoverage:
    split = TensorSplit(model, find_ends(model))
    cut = {id(slot.weight) for slot in split.cuts}
    layers = sorted(find_units(model).layers)
    weights = {weight for path in layers for weight in model.get_submodule(path).parameters()}
    held = sum(weight.numel() / (2 if id(weight) in cut else 1) for weight in weights)
    sizes = tuple(split.sizes()) if split.blocks else ()

    whole: dict[str, dict[str, None]] = {}
    for path, reason in (*split.whole.items(), *_whole_matrices(model, layers, split)):
        whole.setdefault(reason, {})[re.sub(r"\.\d+\b", ".*", path)] = None
    return TensorCoverage(
        policies=tuple(dict.fromkeys(block.policy.name for block in split.blocks)),
        sizes=sizes,
        share=held / sum(weight.numel() for weight in weights) if 2 in sizes and weights else None,
        whole={reason: list(paths) for reason, paths in whole.items()},
    )


def _whole_matrices(model: nn.Module, layers: list[str], split: TensorSplit) -> Iterator[tuple[str, str]]:
    """Vectors are left out: a block's norms and the biases of its row layers are always whole."""
    outer = {f"{block.path}.{name}": why for block in split.blocks for name, why in block.policy.outer.items()}
    beside_experts = {block.path.rpartition(".")[0] for block in split.blocks if block.policy.summed}
    for layer in layers:
        for name, weight in model.get_submodule(layer).named_parameters(prefix=layer):
            owner = name.rpartition(".")[0]
            is_explained = any(f"{owner}.".startswith(f"{path}.") for path in split.whole)
            if weight.ndim > 1 and Slot.at(model, name) not in split.cuts and not is_explained:
                is_router = owner.rpartition(".")[0] in beside_experts
                yield owner, outer.get(owner, _ROUTER if is_router else _UNKNOWN)
