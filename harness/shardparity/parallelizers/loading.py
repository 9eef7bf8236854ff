"""Turns the name after `--parallelizer` into a Parallelizer."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from shardparity.core.errors import UsageError, one_line
from shardparity.core.importing import load_attribute
from shardparity.core.plan import Plan
from shardparity.parallelizers.pipelined import PipelinedModel
from shardparity.parallelizers.protocol import Context, reason_to_decline
from shardparity.parallelizers.registry import pipelined_class


def load_parallelizer(name: str) -> Any:
    """An object with `parallelize`, and with `deparallelize` if it can undo the split."""
    if name == "builtin":
        return ThroughRegistry()
    if ":" not in name:
        raise UsageError(f"unknown parallelizer '{name}'; use builtin, or name your own as module:attribute")
    found = load_attribute(name)
    if inspect.isclass(found) and hasattr(found, "parallelize"):
        try:
            return found()
        except Exception as error:
            raise UsageError(f"{name}() raised {one_line(error)}; name an instance instead") from None
    if hasattr(found, "parallelize"):
        return found
    if callable(found):
        return PlainFunction(found)
    raise UsageError(
        f"{name} is a {type(found).__name__}; name a function(model, mesh), or an object with parallelize()"
    )


class PlainFunction:
    def __init__(self, function: Callable[..., nn.Module]) -> None:
        self._function = function

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        try:
            inspect.signature(self._function).bind(model, context.mesh, **context.options)
        except TypeError as error:
            call = ", ".join(["model", "mesh", *(f"{name}=..." for name in context.options)])
            raise UsageError(f"the parallelizer cannot be called with ({call}): {error}; make the two agree") from None
        return self._function(model, context.mesh, **context.options)


class ThroughRegistry:
    """Tests the model's pipelined class, the way a user's script would use it."""

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        pipelined = pipelined_class(type(model))
        # A class with a parallelize() of its own may not use the parallelizer that it inherits.
        inherited = pipelined.parallelize is PipelinedModel.parallelize
        return reason_to_decline(pipelined.parallelizer, model, plan) if inherited else None

    def parallelize(self, model: Any, context: Context) -> Any:
        if not hasattr(model, "deparallelize"):
            model = pipelined_class(type(model)).from_transformers(model, context.plan)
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
