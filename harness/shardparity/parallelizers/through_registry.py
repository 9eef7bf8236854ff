"""Pipelined classes as a Parallelizer: each is used the way that a user's script would use it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardparity import compat
from shardparity.config.plan import Plan
from shardparity.parallelizers.pipelined import PipelinedModel
from shardparity.parallelizers.protocol import Context, reason_to_decline
from shardparity.parallelizers.registry import pipelined_class, use_class
from shardparity.system.errors import UsageError


class ThroughRegistry:
    answers_on_every_stage = True

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        pipelined = pipelined_class(type(model))
        # A class with a parallelize() of its own may not use the parallelizer that it inherits.
        inherited = pipelined.parallelize is PipelinedModel.parallelize
        return reason_to_decline(pipelined.parallelizer, model, plan) if inherited else None

    def parallelize(self, model: Any, context: Context) -> Any:
        if not (compat.can_be_joined(type(model)) or "deparallelize" in vars(model)):
            model = _converted(model, context.plan)
        if isinstance(model, PipelinedModel):
            model.example_inputs = context.example_inputs
        model.parallelize(**context.options)
        return model

    def deparallelize(self, model: Any, context: Context) -> Any:
        model.deparallelize()
        return model

    def trainer(self, model: Any, context: Context, **settings: Any) -> Any:
        """None where the class's own way of splitting brings no trainer, and the harness is to use its own."""
        has_one = isinstance(model, PipelinedModel) and model.is_parallelized and hasattr(model.parallelizer, "trainer")
        return model.trainer(**settings) if has_one else None


class OwnRegistry(ThroughRegistry):
    """A user's dict from pretrained to pipelined classes. No generated class stands in for one that it lacks."""

    answers_on_every_stage = False

    def __init__(self, name: str, pairs: Mapping[Any, Any]) -> None:
        if not pairs:
            raise UsageError(f"{name} is empty; import the modules that fill it, with --imports")
        for pretrained, pipelined in pairs.items():
            if not all(isinstance(each, type) and issubclass(each, nn.Module) for each in (pretrained, pipelined)):
                raise UsageError(f"{name} maps {pretrained!r:.60} to {pipelined!r:.60}; both must be model classes")
            is_subclass = issubclass(pipelined, pretrained)
            for method in ("parallelize", "deparallelize", *(() if is_subclass else ("from_transformers",))):
                if not hasattr(pipelined, method):
                    raise UsageError(f"in {name}, {pipelined.__name__} has no {method}(); define it")
            use_class(pretrained, pipelined)
        self._name, self.pretrained_classes = name, tuple(pairs)

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        if type(model) not in self.pretrained_classes:
            return f"{self._name} has no pipelined class for {type(model).__name__}"
        return super().declines(model, plan)


def _converted(model: Any, plan: Plan) -> Any:
    pipelined = pipelined_class(type(model))
    if hasattr(pipelined, "from_transformers"):
        return pipelined.from_transformers(model, plan)
    compat.capture_outputs_like(pipelined, type(model))
    model.__class__, model.plan = pipelined, plan
    return model
