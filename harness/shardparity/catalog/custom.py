"""The user's own model and inputs, from a function."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardparity.cases.spec import ModelSpec, Reading, Source
from shardparity.catalog.classes import task_of
from shardparity.catalog.copying import move
from shardparity.config.own_models import INPUTS, Described
from shardparity.system.errors import UsageError, refusing
from shardparity.system.importing import load_attribute, look_in_current_folder


def call_factory(reference: str, pickled: bytes | None = None) -> tuple[nn.Module, dict[str, Any] | None]:
    """Inputs can be made for a transformers model that comes without any."""
    look_in_current_folder()
    factory = load_attribute(reference) if pickled is None else pickle.loads(pickled)
    with refusing(f"{reference}() raised", "it must return (model, inputs)"):
        made = factory()
    match made:
        case (nn.Module() as model, Mapping() as inputs):
            return move(model, torch.device("cpu")), dict(inputs)
        case PreTrainedModel():
            return move(made, torch.device("cpu")), None
    if isinstance(factory, Described):
        raise UsageError(f"own_models.{reference} makes a {type(made).__name__}; make a model, and give it {INPUTS}")
    raise UsageError(
        f"{reference}() returned a {type(made).__name__}; return (model, inputs), with inputs as a dict of arguments"
    )


def function_reading(reference: str, pickled: bytes | None = None) -> Reading:
    model, inputs = call_factory(reference, pickled)
    name, model_type = type(model).__name__, getattr(getattr(model, "config", None), "model_type", None) or "custom"
    spec = ModelSpec(name, model_type, task_of(type(model)), Source.FUNCTION, reference, pickled)
    kind = "a function that builds" if pickled is None else "your own model:"
    return Reading(f"{kind} a {name}{'' if inputs is None else ' and its inputs'}", (spec,))
