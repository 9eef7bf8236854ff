"""Makes an accelerator repeat its own bits, as far as torch can."""

import os
import re
import warnings
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch

# These have a deterministic algorithm, and use it only in torch's strict mode.
_ATTENTION_BACKWARDS = (
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
)
_WARNING = re.compile(r"(\S+) does not have a deterministic implementation")


@cache
def make_deterministic(device_type: str) -> torch.library.Library:
    """It lasts as long as what is returned, which the cache keeps."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # The strict mode would refuse whole models, such as those with a CTC loss or a mixture of experts.
    torch.use_deterministic_algorithms(True, warn_only=True)
    # The strict mode leaves this out too.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return run_strictly(_ATTENTION_BACKWARDS, torch._C._dispatch_key_for_device(device_type))


def run_strictly(operators: Iterable[str], dispatch_key: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in operators:
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", dispatch_key):
            kernel = torch.library.get_kernel(f"aten::{name}", dispatch_key)
            with warnings.catch_warnings(action="ignore"):
                library.impl(name, partial(_strictly, kernel), dispatch_key, with_keyset=True, allow_override=True)
    return library


def _strictly(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    is_on, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(is_on, warn_only=False)
    try:
        return kernel.call_boxed(keys, *args, **kwargs)
    finally:
        torch._C._set_deterministic_algorithms(is_on, warn_only=warns)


def notes_on_determinism(caught: Iterable[warnings.WarningMessage]) -> list[str]:
    names = sorted({found[1] for warning in caught if (found := _WARNING.search(str(warning.message)))})
    return [f"{name} has no deterministic algorithm on this device" for name in names]
