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
    """The plan, with the settings for training or for inference already chosen."""
    mesh: DeviceMesh | None
    """One named dimension for each degree above 1, in the order pp, dp, fsdp, ep, tp, then further axes.

    None where there is no such degree, and the plan only serializes layers on one device.
    """
    device: torch.device
    """This rank's device."""
    example_inputs: Mapping[str, Any] | None = None
    """Keyword arguments that the model can be called with, or None. They differ from the inputs that are judged."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The user's arguments for `parallelize`."""
    sums_gradients: bool = False
    """What the parallelizer has said: that its ranks add their gradients up, and do not average them."""
    places: Mapping[str, Place] = field(default_factory=dict)
    """For a trainer: where in the unsplit model each of the split model's weights belongs."""


@runtime_checkable
class Parallelizer(Protocol):
    """Code that splits a model: an object with these methods, or a class that takes no arguments.

    Every rank calls each method, with an equal model. Without `deparallelize`, the `roundtrip` check is left out.

    One that splits as it loads has `from_pretrained(model_class, folder, context, **settings)` in place of
    `parallelize`, where `settings` are `dtype` and `attn_implementation`. The harness saves the model to that folder,
    and afterwards sets its mode, its frozen weights and any dropout rate that a check lowers. The unsplit model is
    saved and loaded too. Whatever a plain load overwrites is overwritten for both, with a note, and a model that does
    not survive a plain load is `unavailable`.

    These members are optional:

    - `declines(model, plan)` returns a reason or None. A reason makes the case `unsupported`, which an exception never
      does. It is asked in one process, before any rank starts, and may take `--timeout`.
    - `unsupported_checks` maps the name of a check to a reason. Such checks are left out unless `--checks` names them.
    - `answers_on_every_stage = True` makes it a mismatch if an early stage of a pipeline returns None.
    - `length_multiple` and `rows_multiple` are each a number or a function of the plan. The lengths or the rows of all
      calls are then multiples of it. A plain function may have these attributes too.
    - `sums_gradients = True` says that the replicas add their gradients up, and do not average them.
    - `shards(model, context)` returns a dict from names in the split model's `named_parameters()` to `Shard`s, for
      weights that the harness cannot find in the unsplit model by name or by contents.
    - `save_pretrained(model, folder, context)` is its own way to save a split model. The `checkpoint` check then tests
      that plain `from_pretrained` gets everything back.
    - `script(plan, options)` returns source code for `--repro`: the body of a function that returns the split model,
      given `mesh` and `load(**settings)`.
    - `trainer(model, context, *, training, precision, loss)` is for a parallelizer that owns the training step, its
      loss scaling or its checkpoints. It returns a `Trainer`, or an object whose methods and results are the same.
      After `backward`, each weight's `.grad` must hold its gradient times the loss scale. A pipeline that answers on
      its last stage alone needs a trainer to be trained, and `Scheduled` brings one.

    A package can give a parallelizer a name, here for `--parallelizer mine`:

    ```toml
    [project.entry-points."shardparity.parallelizers"]
    mine = "my_package.parity:Mine"
    ```
    """

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        """Split `model`, in place or not, and return what is to be called instead."""

    def deparallelize(self, model: nn.Module, context: Context) -> nn.Module:
        """Given what `parallelize` returned, return the whole model on every rank."""


def reason_to_decline(parallelizer: object, model: nn.Module, plan: Plan) -> str | None:
    declines = getattr(parallelizer, "declines", None)
    reason = declines(model, plan) if declines else None
    return str(reason) if reason else None
