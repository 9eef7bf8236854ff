"""What `shardparity list` asks about the built-in parallelizer."""

import re
from collections.abc import Iterator

import torch
from torch import nn

from shardparity.cases.coverage import Coverage, TensorCoverage
from shardparity.cases.spec import ModelSpec, explained
from shardparity.catalog.build import build, skeleton
from shardparity.catalog.embedding_and_head import Slot, find_ends
from shardparity.catalog.tiny import uses_a_recipe
from shardparity.catalog.units import find_units
from shardparity.config.plan import AXES, Plan
from shardparity.inputs.make import make_batch
from shardparity.parallelizers.builtin.composition import Composition
from shardparity.parallelizers.builtin.tensor.lookup import available_policies
from shardparity.parallelizers.builtin.tensor.tensor import TensorSplit
from shardparity.system.errors import PlanError, UnavailableError, UsageError, one_line
from shardparity.system.importing import import_user_module
from shardparity.tensors.flattening import flatten

_ROUTER = "every rank must choose the same experts"
_UNKNOWN = "no policy fits it"


def coverage(specs: list[ModelSpec], imports: tuple[str, ...], with_tensor: bool) -> Coverage:
    """A tiny model is built and called. Of a checkpoint, the config alone is read."""
    for name in imports:
        import_user_module(name)
    first, notes = specs[0], list[str]()
    try:
        model = build(first).model if first.is_tiny else skeleton(first)
        notes += _call(model, first) if first.is_tiny else []
        has_recipe = first.is_tiny and uses_a_recipe(first, model.config_class)
    except UsageError:
        raise
    except Exception as error:
        unbuilt = f"its tiny model cannot be built: {one_line(error, 200)}"
        reason = str(error) if isinstance(error, UnavailableError) else unbuilt
        return Coverage(tuple(specs), explained(first, reason))
    declined = {axis: why for axis in AXES if (why := _declined(model, axis))}
    return Coverage(
        tuple(specs), None, has_recipe, declined, tuple(notes), _tensor_coverage(specs) if with_tensor else None
    )


@torch.no_grad()
def _call(model: nn.Module, spec: ModelSpec) -> list[str]:
    batch = make_batch(model, spec)
    leaves = (leaf for _, leaf in flatten(model(**batch.labelled)))
    floats = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    if not floats or any(leaf.isnan().any() for leaf in floats):
        raise UnavailableError("the unsplit model's output holds " + ("NaN" if floats else "no floats to compare"))
    return [*batch.lacks, *batch.notes]


def _declined(model: nn.Module, axis: str) -> str | None:
    try:
        return Composition(model, Plan.parse({axis: 2}, "plan")).reason_to_decline()
    except PlanError as error:
        return str(error)


def _tensor_coverage(specs: list[ModelSpec]) -> TensorCoverage | str:
    """Of a family: the class whose rank holds most, with what stays whole in any class. Or why it is not known."""
    try:
        models = [skeleton(spec) for spec in specs]
    except UsageError:
        raise
    except Exception as error:
        return f"the model cannot be built ({one_line(error, 100)})"
    every = [coverage_of(model) for model in models]
    whole: dict[str, dict[str, None]] = {}
    for each, model in zip(every, models, strict=True):
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        for reason, paths in each.whole.items():
            whole.setdefault(reason, {}).update(dict.fromkeys(path.removeprefix(prefix) for path in paths))
    return TensorCoverage(
        policies=tuple(dict.fromkeys(name for each in every for name in each.policies)),
        sizes=tuple(size for size in every[0].sizes if all(size in each.sizes for each in every)),
        share=max((each.share for each in every if each.share), default=None),
        whole={reason: list(paths) for reason, paths in whole.items()},
    )


def policy_roles(imports: tuple[str, ...]) -> list[tuple[str, dict[str, tuple[str, ...]]]]:
    for name in imports:
        import_user_module(name)
    return [(policy.name, policy.roles) for policy in available_policies()]


def coverage_of(model: nn.Module) -> TensorCoverage:
    """Says what a tensor split does to a model, without making it."""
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
