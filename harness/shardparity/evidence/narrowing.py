"""Recognises a split that was told to compute in a narrower dtype than the one that it is tested in."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule


def why_rounded(twin: nn.Module, tested: torch.dtype) -> str | None:
    """A hint for a mismatch."""
    policies: list[object] = [
        each._get_fsdp_state()._mp_policy for each in twin.modules() if isinstance(each, FSDPModule)
    ]
    policies += [each.mixed_precision for each in twin.modules() if "mixed_precision" in vars(each)]
    for field in ("param_dtype", "reduce_dtype", "output_dtype"):
        for policy in policies:
            if (dtype := getattr(policy, field, None)) and dtype != tested and dtype.itemsize < 4:
                name = str(dtype).removeprefix("torch.")
                return (
                    f"its {type(policy).__name__} has {field}={name}; to judge it at that precision, add --dtype {name}"
                )
    return None
