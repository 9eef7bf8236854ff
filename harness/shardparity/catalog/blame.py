"""Whether an exception is the model's own, or a fault of the harness."""

import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from shardparity.system.errors import DeviceError, OutputError, UnavailableError, UnsupportedError, UsageError, one_line

Made = TypeVar("Made")
_MODEL_CODE = ("transformers.", "transformers_modules.", "torch.nn.modules.", "torch.autograd", "huggingface_hub.")


def is_the_models(error: BaseException) -> bool:
    """It came from within a call into the model, its config or its backward pass. Running out of memory is nobody's."""
    if isinstance(error, UnavailableError | OutputError | torch.OutOfMemoryError):
        return not isinstance(error, torch.OutOfMemoryError)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith(_MODEL_CODE) for name in modules)


def require_working_device() -> None:
    """After a device-side assert, such as for a bad index, all that follows in the process fails too."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator and getattr(torch.get_device_module(accelerator), "is_initialized", bool)():
        torch.accelerator.synchronize()


def or_unavailable(build: Callable[[], Made], how: str = "or its inputs cannot be built:") -> Made:
    try:
        return build()
    except (UsageError, UnavailableError, UnsupportedError, DeviceError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not is_the_models(error):
            raise
        raise UnavailableError(f"the unsplit model {how} {one_line(error)}") from error
