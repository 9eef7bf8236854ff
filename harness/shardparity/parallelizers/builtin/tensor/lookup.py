"""Finds the policy for each module of a model."""

import contextlib
import inspect
from dataclasses import dataclass, field

from torch import nn

from shardparity.catalog.embedding_and_head import Slot
from shardparity.parallelizers.builtin.patching import slots_of
from shardparity.parallelizers.builtin.tensor.block import Block, MisfitError
from shardparity.parallelizers.builtin.tensor.own_plan import own_policies
from shardparity.parallelizers.builtin.tensor.policies import BUILT_IN
from shardparity.parallelizers.builtin.tensor.policy import OPTIONAL, Policy
from shardparity.system.errors import UsageError
from shardparity.system.importing import note_registering_module

_registered: dict[str, Policy] = {}
# Each built-in policy, with the attributes that a module must have for it to fit.
_NEEDED = [
    (policy, {name.partition(".")[0] for role in policy.roles.values() for name in role if not name.endswith(OPTIONAL)})
    for policy in BUILT_IN
]
_ALL_NEEDED = {name for _, needed in _NEEDED for name in needed}


def register_policy(policy: Policy) -> Policy:
    """Adds a policy, or replaces the registered one of that name.

    It wins over a model's own `tp_plan`, the built-in policies, and those that were registered before. If it names a
    class exactly and does not fit it, splitting raises. If it fits nothing, the result has a note.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"register_policy needs a Policy, not {policy!r:.60}; build one with shardparity.Policy(...)")
    _registered.pop(policy.name, None)
    _registered[policy.name] = policy
    note_registering_module(inspect.stack(0)[1].frame.f_globals.get("__name__", ""))
    return policy


def available_policies() -> list[Policy]:
    """The registered policies and then the built-in ones, in the order that they are tried."""
    return [*reversed(_registered.values()), *BUILT_IN]


def policies_for(model: nn.Module) -> dict[str, list[Policy]]:
    """The policies that would split this model, by module path. The model may be on the meta device."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"policies_for needs a model, not {model!r:.60}; one on the meta device will do")
    found: dict[str, list[Policy]] = {}
    for block in find_blocks(model).blocks:
        found.setdefault(block.path, []).append(block.policy)
    return found


@dataclass
class Blocks:
    blocks: list[Block] = field(default_factory=list)
    whole: dict[str, str] = field(default_factory=dict)
    """The modules that a policy fits and cannot split, and why."""
    unused: list[str] = field(default_factory=list)
    """The registered policies that split nothing in this model."""


def find_blocks(model: nn.Module) -> Blocks:
    found, taken = Blocks(), set[Slot]()
    own, tied = own_policies(model), {slot for slots in slots_of(model).values() if len(slots) > 1 for slot in slots}
    # Each source of policies has its turn at the whole model, since one may name from a parent what another names
    # from the child.
    sources = [lambda _: reversed(_registered.values()), lambda module: [own[module]] if module in own else []]
    for source in (*sources, _built_in):
        for path, module in model.named_modules():
            for block in _fitting(path, module, list(source(module))):
                if taken & block.cuts.keys():
                    continue
                reason = block.reason_to_stay_whole()
                if reason is None and tied & block.cuts.keys():
                    reason = "its weights are tied to those of another module"
                if reason:
                    found.whole.setdefault(path, reason)
                    taken |= block.cuts.keys() if block.policy.name != "tp_plan" else set()
                else:
                    found.blocks.append(block)
                    taken |= block.cuts.keys()
    fitted = {block.policy.name for block in found.blocks}
    found.unused = [name for name in _registered if name not in fitted]
    return found


def _built_in(module: nn.Module) -> tuple[Policy, ...]:
    """Names mean what these policies take them to mean only within transformers."""
    is_theirs = any(kind.__module__.startswith("transformers.models.") for kind in type(module).__mro__)
    if not is_theirs:
        return ()
    # Trying them all on every module would take longer than the split itself.
    names = {*module._modules, *module._parameters, *vars(module), *_class_attributes(module.__class__)}
    return tuple(policy for policy, needed in _NEEDED if needed <= names)


def _class_attributes(kind: type) -> set[str]:
    return {name for base in kind.__mro__ for name in _ALL_NEEDED & vars(base).keys()}


def _fitting(path: str, module: nn.Module, policies: list[Policy]) -> list[Block]:
    blocks = []
    for policy in policies:
        with contextlib.suppress(MisfitError):
            blocks.append(_fit(path, module, policy))
    return blocks


def _fit(path: str, module: nn.Module, policy: Policy) -> Block:
    try:
        return Block.fit(path, module, policy)
    except MisfitError as misfit:
        names_it = any(wanted in (type(module), type(module).__name__) for wanted in policy.classes)
        if names_it and _registered.get(policy.name) is policy:
            raise UsageError(f"the policy '{policy.name}' does not fit {path}: {misfit}; correct the policy") from None
        raise
