"""One module a check. Each has `observe(subject)`, which runs unchanged on the reference and on the twin."""

from importlib import import_module
from typing import Any

from shardparity.core.plan import Plan

_PLANS = {
    "forward": (Plan.for_inference,),
    "roundtrip": (Plan.for_training, Plan.for_inference),
}
NAMES = tuple(_PLANS)


def load_check(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def plans_of(name: str, plan: Plan) -> list[Plan]:
    """The settings that a check runs under, of a plan that may have others for inference."""
    return list({str(each): each for each in (choose(plan) for choose in _PLANS[name])}.values())
