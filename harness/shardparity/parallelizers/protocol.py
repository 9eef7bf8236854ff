"""What a parallelizer is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardparity.config.plan import Plan
from shardparity.tensors.weights import Place


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a parallelizer is told. Later releases may add fields."""

    plan: Plan
    """With the settings for training or for inference already chosen."""
    mesh: DeviceMesh | None
    """One named dimension for each degree above 1, in the order pp, dp, fsdp, ep, tp, then further axes.

    None where there is no such degree, and the plan only serializes layers on one device.
    """
    device: torch.device
    """This rank's device."""
    example_inputs: Mapping[str, Any] | None = None
    """Keyword arguments that the model can be called with."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The user's arguments for `parallelize`."""
    sums_gradients: bool = False
    """What the parallelizer has said: that its ranks add their gradients up, and do not average them."""
    places: Mapping[str, Place] = field(default_factory=dict)
    """For a trainer: where in the unsplit model each of the split model's weights belongs."""


@runtime_checkable
class Parallelizer(Protocol):
    """Every rank calls each method, with an equal model.

    In place of `parallelize`, one that splits as it loads has
    `from_pretrained(model_class, folder, context, **settings)`. These are optional:

    - `declines(model, plan) -> str | None`. A reason makes the case `unsupported`, which an exception never does.
      It is asked in one process, before any rank starts.
    - `answers_on_every_stage = True` makes it a mismatch if an early stage of a pipeline returns None.
    - `length_multiple` and `rows_multiple`, each a number or a function of the plan, which all calls then keep to.
    - `sums_gradients = True`, if its replicas add their gradients up.
    - `unsupported_checks`, from the name of a check to the reason.
    - `shards(model, context)`, from names in the split model's `named_parameters()` to `Shard`s.
    - `save_pretrained(model, folder, context)`, its own way to save a split model for plain `from_pretrained`.
    - `script(plan, options)`, the body of a function for `--repro` that returns the split model, given `load()`.
    - `trainer(model, context, *, training, precision, loss)`, which returns a `Trainer` or an object with its methods.
    """

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        """Split `model`, in place or not, and return what is to be called instead."""

    def deparallelize(self, model: nn.Module, context: Context) -> nn.Module:
        """Given what `parallelize` returned, return the whole model on every rank."""


def reason_to_decline(parallelizer: object, model: nn.Module, plan: Plan) -> str | None:
    declines = getattr(parallelizer, "declines", None)
    reason = declines(model, plan) if declines else None
    return str(reason) if reason else None
