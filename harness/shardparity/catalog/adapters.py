"""peft's models. Each takes the inputs of its base model, and gets that one's checks."""

from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardparity.cases.spec import Task
from shardparity.system.errors import UnavailableError, UsageError

# Unlike every other size of a tiny model, and with a scale that is not 1.
_RANK, _ALPHA = 6, 9
_TASK_TYPES = {Task.CAUSAL_LM: "CAUSAL_LM", Task.SEQ2SEQ_LM: "SEQ_2_SEQ_LM"}


def is_adapted(model: object) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def base_of(model: Any) -> Any:
    """The model within a PeftModel, with the adapter's layers in it. Any other is its own base."""
    return model.get_base_model() if is_adapted(model) else model


def is_of_transformers(model: nn.Module) -> bool:
    return isinstance(base_of(model), PreTrainedModel)


def is_of_the_adapter(model: Any, name: str) -> bool:
    return not model.peft_config.keys().isdisjoint(name.split("."))


def with_lora(model: Any, task: Task) -> nn.Module:
    """On every linear layer but the one that projects onto the vocabulary, which may be tied."""
    if find_spec("peft") is None:
        raise UsageError("--lora needs peft; run: pip install 'shardparity[lora]'")
    if is_adapted(model):
        raise UsageError("this model has an adapter already; drop --lora")
    import peft

    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    # nn.MultiheadAttention reads its projection's weight, and never calls that subclass of Linear.
    linear = {name: each for name, each in model.named_modules() if type(each) in (nn.Linear, Conv1D)}
    if not (targets := [name for name, each in linear.items() if each is not head]):
        raise UnavailableError(f"{type(model).__name__} has no linear layer to adapt")
    is_transposed = isinstance(linear[targets[0]], Conv1D)
    config = peft.LoraConfig(
        r=_RANK,
        lora_alpha=_ALPHA,
        target_modules=targets,
        task_type=_TASK_TYPES.get(task),
        fan_in_fan_out=is_transposed,
    )
    adapted: nn.Module = peft.get_peft_model(model, config)
    return adapted
