"""Keeps an optimizer from rounding to 16 bits within its step, as Muon does.

That would turn the last bit of a gradient into a difference of a percent in the update, in some runs and not in others.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

_CASTS = {torch.Tensor.bfloat16, torch.Tensor.half, torch.Tensor.float}


class _Wide(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CASTS:
            # As a cast that narrows does, it makes a copy, which the optimizer may change in place.
            return args[0].to(self._dtype, copy=func is not torch.Tensor.float)
        kwargs = {name: self._widened(value) for name, value in (kwargs or {}).items()}
        is_narrowing = func is torch.Tensor.to and any(
            each in (torch.bfloat16, torch.float16) for each in args[1:] if isinstance(each, torch.dtype)
        )
        return func(*map(self._widened, args), **kwargs | ({"copy": True} if is_narrowing else {}))

    def _widened(self, value: Any) -> Any:
        return (
            self._dtype if isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize < 8 else value
        )


@contextlib.contextmanager
def unrounded_steps(dtype: torch.dtype) -> Iterator[None]:
    """Every optimizer that steps meanwhile computes in `dtype`."""
    entered: list[contextlib.ExitStack] = []

    def enter(*_: Any) -> None:
        entered.append(stack := contextlib.ExitStack())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_Wide(dtype))

    try:
        with (
            register_optimizer_step_pre_hook(enter),
            register_optimizer_step_post_hook(lambda *_: entered.pop().close()),
        ):
            yield
    finally:
        while entered:
            entered.pop().close()
