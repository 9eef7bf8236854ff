"""The user's own model and inputs, from a function."""

import pickle
from collections.abc import Mapping

import torch
from torch import nn

from shardparity.cases.spec import ModelSpec, Reading, Source
from shardparity.catalog.adapters import base_of, is_of_transformers
from shardparity.catalog.classes import task_of
from shardparity.catalog.copying import move
from shardparity.catalog.meta import materialize
from shardparity.catalog.own_inputs import OwnInputs
from shardparity.config.own_models import INPUTS, Described
from shardparity.system.errors import UsageError, refusing
from shardparity.system.importing import load_attribute, look_in_current_folder


def call_factory(reference: str, pickled: bytes | None = None) -> tuple[nn.Module, OwnInputs | None]:
    """Inputs can be made for a transformers model that comes without any, and for a peft model around one."""
    look_in_current_folder()
    factory = load_attribute(reference) if pickled is None else pickle.loads(pickled)
    with refusing(f"{reference}() raised", "it must return (model, inputs)"):
        made = factory()
    match made:
        case nn.Module() if is_of_transformers(made):
            return _on_the_cpu(made), None
        case (nn.Module() as model, inputs, *loss) if (
            _are_inputs(inputs) and len(loss) < 2 and all(map(callable, loss))
        ):
            return _on_the_cpu(model), OwnInputs.of(model, inputs, next(iter(loss), None))
    if isinstance(factory, Described):
        raise UsageError(f"own_models.{reference} makes a {type(made).__name__}; make a model, and give it {INPUTS}")
    raise UsageError(
        f"{reference}() returned a {type(made).__name__}; return (model, inputs) or (model, inputs, loss), with the "
        "inputs as a dict, a tuple, or a function of the rows and the length"
    )


def _are_inputs(value: object) -> bool:
    is_a_function = callable(value) and not isinstance(value, nn.Module)
    return is_a_function or isinstance(value, Mapping | tuple | list | torch.Tensor)


def _on_the_cpu(model: nn.Module) -> nn.Module:
    materialize(model)
    return move(model, torch.device("cpu"))


def function_reading(reference: str, pickled: bytes | None = None) -> Reading:
    model, inputs = call_factory(reference, pickled)
    name, model_type = type(model).__name__, getattr(getattr(model, "config", None), "model_type", None) or "custom"
    spec = ModelSpec(name, model_type, task_of(type(base_of(model))), Source.FUNCTION, reference, pickled)
    kind = "a function that builds" if pickled is None else "your own model:"
    return Reading(f"{kind} a {name}{'' if inputs is None else ' and its inputs'}", (spec,))
