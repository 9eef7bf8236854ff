"""What a model's `forward` takes."""

import inspect
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from shardparity.cases.spec import ModelSpec
from shardparity.catalog.adapters import base_of
from shardparity.inputs import reshaping, text
from shardparity.inputs.batch import Batch, Request

_POSITION_LIMITS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_target_positions")


class Signature:
    def __init__(self, model: nn.Module, spec: ModelSpec, usual: Batch, replicas: int = 1) -> None:
        """`replicas` are dealt the rows of a call."""
        model = base_of(model)
        self.model, self.task, self.usual, self.replicas = model, spec.task, usual, replicas
        self.parameters = inspect.signature(model.forward).parameters
        has_config = isinstance(getattr(model, "config", None), PretrainedConfig)
        self._request = Request(model, spec.task, recipes=spec.recipes) if has_config else None

    def takes(self, name: str) -> bool:
        return name in self.parameters and not (self._request and name in self._request.recipe.omit)

    def is_optional(self, name: str) -> bool:
        return name in self.parameters and self.parameters[name].default is not inspect.Parameter.empty

    def setting(self, *names: str, of: str = "text") -> Any:
        return self._request.setting(*names, of=of) if self._request else None

    def adding(self, batch: Batch, **arguments: Any) -> Batch | None:
        """None if the model takes none of them."""
        taken = {name: value for name, value in arguments.items() if self.takes(name)}
        return replace(batch, inputs=batch.inputs | taken) if taken else None

    def adding_keywords(self, batch: Batch, **arguments: Any) -> Batch | None:
        """transformers takes these among the further keywords of `forward`."""
        if self._request and any(each.kind is each.VAR_KEYWORD for each in self.parameters.values()):
            return replace(batch, inputs=batch.inputs | arguments)
        return self.adding(batch, **arguments)

    @property
    def is_a_lone_decoder(self) -> bool:
        return self.task.decodes and "decoder_input_ids" not in self.usual.inputs

    @cached_property
    def tokens(self) -> reshaping.Tokens:
        if (request := self._request) is None:
            return reshaping.Tokens()
        marks = (text.token_id(request, name) for name in text.MARKS_OF_OTHER_MODALITIES)
        has_others = any(map(is_float, self.usual.inputs.values()))
        return reshaping.Tokens(
            text.pad_id(request), frozenset(each for each in marks if has_others and each is not None)
        )

    @cached_property
    def position_limit(self) -> int | None:
        """None where positions are computed, and not looked up."""
        tables = [module for module in self.model.modules() if isinstance(module, nn.Embedding)]
        if self._request is None:
            own = self.usual.inputs.get("input_ids", torch.empty(0)).shape[-1]
            return min((len(each.weight) for each in tables[1:] if len(each.weight) >= own), default=None)
        limit = self.setting(*_POSITION_LIMITS)
        if type(limit) is not int or limit < 2 or self.setting("rope_parameters", "rope_theta"):
            return None
        # Some count their positions from the padding's id.
        firsts = (each.padding_idx + 1 for each in tables if len(each.weight) == limit and each.padding_idx is not None)
        return limit - next(firsts, 0)


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
