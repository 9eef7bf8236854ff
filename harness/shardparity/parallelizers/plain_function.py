"""A `function(model, mesh) -> model` as a Parallelizer."""

import inspect
from collections.abc import Callable

from torch import nn

from shardparity.parallelizers.protocol import Context
from shardparity.system.errors import UsageError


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
