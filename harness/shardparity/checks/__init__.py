"""One module a check. Each has `observe(subject)`, which runs unchanged on the reference and on the twin."""

from importlib import import_module
from typing import Any

from shardparity.core.plan import Plan
from shardparity.core.spec import ModelSpec

_PLANS = {
    "forward": (Plan.for_training, Plan.for_inference),
    "roundtrip": (Plan.for_training, Plan.for_inference),
    "gradients": (Plan.for_training,),
    "training": (Plan.for_training,),
    "dropout": (Plan.for_training,),
    "generate": (Plan.for_inference,),
    "checkpoint": (Plan.for_training,),
}
NAMES = tuple(_PLANS)


def load_check(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def plans_of(name: str, plan: Plan) -> list[Plan]:
    """The settings that a check runs under, of a plan that may have others for inference."""
    return list({str(each): each for each in (choose(plan) for choose in _PLANS[name]) if each.splits}.values())


def applies(name: str, spec: ModelSpec) -> bool:
    return name != "generate" or spec.task.decodes
