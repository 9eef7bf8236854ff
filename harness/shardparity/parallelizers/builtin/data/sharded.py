"""Shards weights across replicas with FSDP2, and takes FSDP2 off again, which it cannot do itself."""

import inspect
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves, tree_map

from shardparity.catalog.embedding_and_head import Slot
from shardparity.catalog.units import find_units
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.data.replicated import average_gradients
from shardparity.parallelizers.builtin.patching import Undo, refill, slots_of
from shardparity.parallelizers.wrapping import Forward, around


def shard_fully(model: nn.Module, layers: Sequence[nn.Module], mesh: DeviceMesh, undo: Undo) -> None:
    """Each of `layers` is gathered for its own call, and the other weights for the whole of the model's.

    The mesh is fsdp, or dp and fsdp.
    """
    weights = slots_of(model)
    size = mesh.size(mesh.ndim - 1)
    replicated = {weight for weight in weights if _axis_to_shard(weight, size) is None} | _in_separate_experts(model)
    before = {module: (type(module), set(vars(module))) for module in model.modules()}
    for module in (*_without_ties(layers, weights), model):
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=True,
            shard_placement_fn=partial(_placement, size),
            ignored_params=replicated,
        )
        undo.callback(module.register_forward_hook(_without_views_of_weights, prepend=True).remove)
    if hasattr(model, "generate"):
        # It calls the encoder alone, which needs the weights that are gathered for the model.
        undo.callback(partial(_restore_method, model, "generate", vars(model).get("generate")))
        register_fsdp_forward_method(model, "generate")
        # A replica that has finished must still take part in gathering the weights for the others.
        undo.callback(around(model, lambda generate, *a, **k: generate(*a, **{"synced_gpus": True} | k), "generate"))
    added = {module: (kind, set(vars(module)) - names - {"generate"}) for module, (kind, names) in before.items()}
    sharded = [(_emptied(weight), slots) for weight, slots in weights.items() if weight not in replicated]
    undo.callback(_unshard, model, sharded, added)
    undo.callback(around(model, partial(_recovering, model)))
    kept = [weight for weight in weights if weight in replicated]
    axes = [Ranks(group) for group in mesh.get_all_groups()]
    average_gradients(kept, axes, undo)


def layers_that_run_their_hooks(model: nn.Module) -> list[nn.Module]:
    """Hooks gather a layer. A reversible layer's backward pass goes past them, and so does `layer.forward(...)`."""

    def calls_forward(module: nn.Module) -> bool:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        return code is not None and "forward" in code.co_names and "super" not in code.co_names

    stacks = (child for module in filter(calls_forward, model.modules()) for child in module.children())
    bypassed = {layer for stack in stacks for layer in stack.children()}
    # A codec may be called once for each row, and replicas need not have as many.
    codecs = (module for module in model.modules() if module is not model and hasattr(module, "encode"))
    bypassed |= {layer for codec in codecs for layer in codec.modules()}
    layers = find_units(model).layer_modules
    return [layer for layer in layers if layer not in bypassed and not hasattr(layer, "backward_pass")]


def _in_separate_experts(model: nn.Module) -> set[nn.Parameter]:
    """FSDP2 needs the same weights to get gradients on every replica, and an expert that gets no token has none."""
    banks = (module for path, module in model.named_modules() if path.rpartition(".")[2] == "experts")
    return {weight for bank in banks if isinstance(bank, nn.ModuleList | nn.ModuleDict) for weight in bank.parameters()}


def _without_views_of_weights(module: nn.Module, _: Any, output: Any) -> Any:
    """FSDP2 is about to free the gathered weights, and reading a view of one would then crash the process."""

    def is_a_view(leaf: Any) -> bool:
        return isinstance(leaf, nn.Parameter) or isinstance(getattr(leaf, "_base", None), nn.Parameter)

    if not any(map(is_a_view, tree_leaves(output))):
        return None
    return tree_map(lambda leaf: leaf.clone() if is_a_view(leaf) else leaf, output)


def _recovering(model: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """After an exception, FSDP2 would take the next call to be a part of the one that failed."""
    try:
        return forward(*args, **kwargs)
    except Exception:
        getattr(model, "reset_iter_state", model.reshard)()
        raise


def _placement(size: int, weight: nn.Parameter) -> Shard:
    return Shard(_axis_to_shard(weight, size) or 0)


def _axis_to_shard(weight: torch.Tensor, size: int) -> int | None:
    """None for a weight that FSDP2 cannot shard, or would then gather in the wrong order."""
    if weight.ndim == 0 or weight.numel() == 0 or not weight.is_floating_point() or not weight.is_contiguous():
        return None
    if not isinstance(weight, DTensor):
        return 0
    (placement,) = weight.placements
    taken = getattr(placement, "dim", None)
    if taken != 0:
        return 0
    # Only the first axis may be sharded unevenly.
    free = next((axis for axis in range(1, weight.ndim) if weight.shape[axis] % size == 0), None)
    nests = type(placement) is Shard and len(weight) % (weight.device_mesh.size() * size) == 0
    return 0 if nests else free


def _without_ties(layers: Sequence[nn.Module], weights: dict[nn.Parameter, list[Slot]]) -> list[nn.Module]:
    """A weight can belong to one group alone."""

    def keeps_to_itself(layer: nn.Module) -> bool:
        own = set(layer.modules())
        users = (slot.module for weight in layer.parameters() for slot in weights[weight])
        return all(module in own for module in users) and all(holders[weight] == 1 for weight in layer.parameters())

    holders = Counter(weight for layer in layers for weight in layer.parameters())
    return [layer for layer in layers if keeps_to_itself(layer)]


def _emptied(weight: nn.Parameter) -> nn.Parameter:
    """What is filled with the whole weight in the end. A tensor split keeps the original for that itself."""
    if isinstance(weight, DTensor):
        return nn.Parameter(torch.empty(0, dtype=weight.dtype, device=weight.device))
    weight.data, weight.grad = weight.new_empty(0), None
    return weight


def _unshard(model: nn.Module, weights: list[tuple[nn.Parameter, list[Slot]]], added: dict[nn.Module, Any]) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    refill(weights)
    for module, (kind, names) in added.items():
        _take_off(module, kind, names)


def _take_off(module: nn.Module, kind: type, attributes: set[str]) -> None:
    module.__class__ = kind
    for name in attributes:
        vars(module).pop(name, None)
    _composable_state._module_state_mapping.pop(module, None)
    tables = {name: hooks for name, hooks in vars(module).items() if "_hooks" in name and isinstance(hooks, dict)}
    theirs = {key for hooks in tables.values() for key, hook in hooks.items() if _is_fsdps(hook)}
    for hooks in tables.values():
        for key in theirs & hooks.keys():
            del hooks[key]


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _restore_method(module: nn.Module, name: str, own: Any) -> None:
    del vars(module)[name]
    if own is not None:
        vars(module)[name] = own
