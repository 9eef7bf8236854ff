"""What the running call has asked the model for, which the layers far below it need to know."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardparity.parallelizers.builtin.patching import Undo, using_attributes
from shardparity.parallelizers.builtin.tensor.logits import make_whole
from shardparity.parallelizers.wrapping import Forward, around


@dataclass
class Request:
    wants_attentions: bool = False
    wants_loss: bool = False

    def follow(self, model: nn.Module, undo: Undo) -> None:
        """An encoder may be called alone, as `generate` does, so each model within the model is followed."""
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                names = list(inspect.signature(module.forward).parameters)
                undo.callback(around(module, partial(self._answer, module, names)))

    def _answer(self, model: Any, names: list[str], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        attentions = given.get("output_attentions")
        attentions = getattr(model.config, "output_attentions", False) if attentions is None else attentions
        takes_the_loss = given.get("labels") is not None and not self.wants_loss
        wants = {"wants_attentions": attentions, "wants_loss": takes_the_loss}
        with using_attributes([(self, name, True) for name, wanted in wants.items() if wanted]):
            output = forward(*args, **kwargs)
        return make_whole(output) if takes_the_loss else output
