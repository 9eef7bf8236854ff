"""The user's own model and inputs, from `module:function`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardparity.catalog.classes import task_of
from shardparity.core.errors import UsageError, one_line
from shardparity.core.importing import load_attribute
from shardparity.core.spec import ModelSpec, Source


def call_factory(reference: str) -> tuple[nn.Module, dict[str, Any]]:
    factory = load_attribute(reference)
    try:
        made = factory()
    except Exception as error:
        raise UsageError(f"{reference}() raised {one_line(error)}; it must return (model, inputs)") from None
    match made:
        case (nn.Module() as model, Mapping() as inputs):
            return model, dict(inputs)
    raise UsageError(
        f"{reference}() returned a {type(made).__name__}; return (model, inputs), with inputs as a dict of arguments"
    )


def function_spec(reference: str) -> ModelSpec:
    model, _ = call_factory(reference)
    model_type = getattr(getattr(model, "config", None), "model_type", None) or "custom"
    return ModelSpec(type(model).__name__, model_type, task_of(type(model)), Source.FUNCTION, reference)
