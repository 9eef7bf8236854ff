"""The tensor, pipeline, FSDP and expert parallelism that `from_pretrained` applies itself."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers.distributed import DistributedConfig

from shardparity.config.plan import ENDS, Plan
from shardparity.parallelizers.protocol import Context

_SIZES = {"pp": "pp_size", "dp": "dp_replicate_size", "fsdp": "fsdp_size", "tp": "tp_size", "ep": "ep_size"}


class Transformers:
    """Each `--option` is a further argument of `DistributedConfig`."""

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        if any(plan.slices(end) > 1 for end in ENDS):
            return "transformers does not serialize layers"
        for axis in plan.degrees:
            if not hasattr(DistributedConfig, _SIZES.get(axis, axis)):
                return f"this version of transformers does not split along {axis}"
            kind = "fsdp" if axis == "dp" else axis
            if not getattr(model, f"_{kind}_plan", None):
                return f"{type(model).__name__} declares no {kind}_plan"
        if plan.pp > 1 and plan.replicas > 1:
            return "transformers does not combine a pipeline with replicas"
        if plan.ep > 1 and plan.tp > 1:
            return "transformers lays ep over its tp ranks, and not beside them"
        return f"transformers has no setting for {min(plan.options)}" if plan.options else None

    def from_pretrained(self, model_class: Any, folder: Path, context: Context, **settings: Any) -> Any:
        config = DistributedConfig(**_arguments(context.plan) | dict(context.options))
        with _on(context.device):
            return model_class.from_pretrained(folder, distributed_config=config, **settings)

    def save_pretrained(self, model: Any, folder: Path, context: Context) -> None:
        with _on(context.device):
            model.save_pretrained(folder)

    def script(self, plan: Plan, options: dict[str, Any]) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in (_arguments(plan) | options).items())
        return (
            "from transformers.distributed import DistributedConfig\n"
            "torch._C._get_accelerator = lambda *_: device\n"
            f"return load(distributed_config=DistributedConfig({arguments}))"
        )


def _on(device: torch.device) -> AbstractContextManager[Any]:
    """transformers has no setting for the device. It takes torch's accelerator, and the index in LOCAL_RANK."""
    return mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device(device.type))


def _arguments(plan: Plan) -> dict[str, Any]:
    sizes: dict[str, Any] = {_SIZES[axis]: degree for axis, degree in plan.degrees.items()}
    # Ranks that share a batch are tp ranks to transformers, here with nothing but the experts split.
    return sizes | ({"tp_size": plan.ep, "tp_plan": {}} if plan.ep > 1 else {})
