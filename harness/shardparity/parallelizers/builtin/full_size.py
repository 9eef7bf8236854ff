"""What a shrunk or cut model cannot show about the model that it stands for."""

import re
from dataclasses import replace

from torch import nn

from shardparity import compat
from shardparity.cases.spec import ModelSpec
from shardparity.catalog.build import full_size_skeleton, skeleton
from shardparity.catalog.shrinking.rules import is_kind
from shardparity.catalog.shrinking.shrinker import configs_within
from shardparity.config.plan import Plan
from shardparity.parallelizers.builtin.composition import Composition
from shardparity.system.errors import PlanError, refusing, some_of


def full_size_remarks(spec: ModelSpec, plans: list[Plan]) -> dict[Plan, list[str]]:
    """The arithmetic is the built-in parallelizer's, whichever is tested."""
    with refusing(f"no {spec.class_name} can be built from {spec.location}:", "mend the config", 160):
        full = full_size_skeleton(spec)
    size = sum(weight.numel() for weight in full.parameters())
    remarks = []
    if quantization := getattr(full.config, "quantization_config", None):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        remarks.append(f"the config's quantization{f' ({method})' if method else ''} is not tested")
    fields = (field for config in configs_within(full.config) for field in compat.constructor_arguments(config).items())
    if unbound := [name for name, value in fields if value and is_kind(name, "unbound")]:
        remarks.append(f"the choice of tokens by {unbound[0]} is not tested, since the texts are shorter")
    try:
        lost = lost_kinds(full, skeleton(spec))
    except Exception:
        # The cases will say why.
        lost = []
    remarks += [f"the shrunk model lacks these kinds of module: {some_of(lost)}"] if lost else []
    return {plan: [f"at full size, with {size:,} parameters, {_division(full, plan)}", *remarks] for plan in plans}


def first_layers_remarks(spec: ModelSpec) -> list[str]:
    try:
        whole, cut = _kinds(skeleton(replace(spec, layers=None))), _kinds(skeleton(spec))
    except Exception:
        # The cases will say why.
        return []
    lost = {kind: layer for kind, layer in whole.items() if kind not in cut}
    enough = max(lost.values(), default=0) + 1
    return [f"the first {spec.layers} layers have no {some_of(sorted(lost))}; --layers {enough} would"] if lost else []


def lost_kinds(full: nn.Module, tiny: nn.Module) -> list[str]:
    return sorted(_kinds(full).keys() - _kinds(tiny).keys())


def _kinds(model: nn.Module) -> dict[str, int]:
    """The classes of modules with weights, and the config's types of layer, each with the first layer that has one."""
    found: dict[str, int] = {}
    for path, module in model.named_modules():
        if next(module.parameters(), None) is not None:
            found.setdefault(type(module).__name__, int(next(iter(re.findall(r"\.(\d+)\b", path)), 0)))
    for config in configs_within(model.config):
        for layer, kind in enumerate(compat.config_value(config, "layer_types") or ()):
            found.setdefault(str(kind), layer)
    return found


def _division(full: nn.Module, plan: Plan) -> str:
    try:
        reason = Composition(full, plan.replace(axes={})).reason_to_decline()
    except PlanError as error:
        return f"the model does not divide under {plan}: {error}"
    if reason and "does not divide" not in reason:
        return f"it is not known whether the model divides under {plan}: {reason}"
    return f"the model does not divide under {plan}: {reason}" if reason else f"the model divides under {plan}"
