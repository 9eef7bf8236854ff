"""DeepSpeed's automatic tensor parallelism: its inference engine in eval mode, and its training engine otherwise."""

import os
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import nn

from shardparity.config.plan import Plan
from shardparity.parallelizers.protocol import Context
from shardparity.system.errors import UsageError


class DeepSpeed:
    """Each `--option` is a further key of its `tensor_parallel` config."""

    unsupported_checks: ClassVar = {"checkpoint": "the adapter does not drive DeepSpeed's own checkpoints"}

    def __init__(self) -> None:
        if find_spec("deepspeed") is None:
            raise UsageError("DeepSpeed is not installed; run: pip install 'shardparity[deepspeed]'")

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        return None if set(plan.degrees) == {"tp"} and not plan.options else "AutoTP splits along tp alone"

    def parallelize(self, model: Any, context: Context) -> Any:
        if context.device.type == "cpu":
            os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(context.plan.world_size))
        import deepspeed

        size, dtype = context.plan.tp, next(model.parameters()).dtype
        if not model.training:
            return deepspeed.init_inference(
                model, tensor_parallel={"tp_size": size, **context.options}, dtype=dtype
            ).module
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "tensor_parallel": {"autotp_size": size, **context.options},
            "bf16": {"enabled": dtype == torch.bfloat16},
            "fp16": {"enabled": dtype == torch.float16},
        }
        return deepspeed.initialize(model=model, config=config)[0].module
