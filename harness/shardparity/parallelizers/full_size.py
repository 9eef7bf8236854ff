"""What a shrunk model cannot show about the model that it stands for."""

from torch import nn

from shardparity.catalog.build import full_size_skeleton, skeleton
from shardparity.core.errors import PlanError, UsageError, one_line, some_of
from shardparity.core.plan import Plan
from shardparity.core.spec import ModelSpec
from shardparity.parallelizers.builtin.composition import Composition


def full_size_remarks(spec: ModelSpec, plans: list[Plan]) -> dict[Plan, list[str]]:
    """The arithmetic is the built-in parallelizer's, whichever is tested."""
    try:
        full = full_size_skeleton(spec)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"no {spec.class_name} can be built from {spec.location}: {one_line(error, 160)}; mend the config"
        ) from None
    size = sum(weight.numel() for weight in full.parameters())
    remarks = []
    if quantization := getattr(full.config, "quantization_config", None):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        remarks.append(f"the config's quantization{f' ({method})' if method else ''} is not tested")
    try:
        lost = lost_kinds(full, skeleton(spec))
    except Exception:
        # The cases will say why.
        lost = []
    remarks += [f"the shrunk model lacks these kinds of module: {some_of(lost)}"] if lost else []
    return {plan: [f"at full size, with {size:,} parameters, {_division(full, plan)}", *remarks] for plan in plans}


def lost_kinds(full: nn.Module, tiny: nn.Module) -> list[str]:
    def kinds(model: nn.Module) -> set[str]:
        return {type(each).__name__ for each in model.modules() if next(each.parameters(), None) is not None}

    return sorted(kinds(full) - kinds(tiny))


def _division(full: nn.Module, plan: Plan) -> str:
    try:
        reason = Composition(full, plan.replace(axes={})).reason_to_decline()
    except PlanError as error:
        reason = str(error)
    return f"the model does not divide under {plan}: {reason}" if reason else f"the model divides under {plan}"
