"""Makes runs in different dtypes and on different devices compute the same function."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from shardparity.compare.buffers import loaded_dtypes

_DRAWS = {torch.rand, torch.randn}
_DRAWS_LIKE: dict[Any, Any] = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}
_RANDOM = {*_DRAWS, *_DRAWS_LIKE, F.gumbel_softmax}


@contextlib.contextmanager
def comparable(dtype: torch.dtype, on_draw: Callable[[], Any], may_draw: bool = True) -> Iterator[None]:
    """A model that is taken not to draw is spared a mode, which is slow and which torch.compile trips over.

    In float64 there is a mode in any case, so a draw is always noticed there.
    """
    with contextlib.ExitStack() as stack:
        if dtype == torch.float64:
            stack.enter_context(_KeepWide(on_draw))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        elif may_draw:
            stack.enter_context(_SameDraws(on_draw))
        yield


def cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """In a narrow dtype, buffers are as a plain load leaves them. A model that already has it is left as it is."""
    is_narrow = dtype.itemsize < torch.float32.itemsize
    if is_narrow and {weight.dtype for weight in model.parameters() if weight.is_floating_point()} == {dtype}:
        return model
    loaded = loaded_dtypes(model, dtype) if is_narrow else {}
    wide = {place: getattr(*place).to(own) for place, own in loaded.items() if own != dtype}
    model.to(dtype)
    for (module, name), buffer in wide.items():
        module._buffers[name] = buffer
    if dtype == torch.float64 and hasattr(model, "set_experts_implementation"):
        # The fused expert kernels have no float64.
        model.set_experts_implementation("eager")  # type: ignore[operator]
    return model


class _SameDraws(TorchFunctionMode):
    """One seed gives other numbers in another dtype or on another device, so draw as float32 on the CPU."""

    def __init__(self, on_draw: Callable[[], Any]) -> None:
        super().__init__()
        self._on_draw = on_draw

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.gumbel_softmax:
            self._on_draw()
            return _gumbel_softmax(*args, **kwargs)
        if func in _DRAWS_LIKE and type(args[0]) is torch.Tensor:
            kwargs = {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            kwargs.pop("memory_format", None)
            func, args = _DRAWS_LIKE[func], (args[0].shape,)
        if func not in _DRAWS or kwargs.get("generator") is not None or "out" in kwargs:
            return func(*args, **kwargs)
        self._on_draw()
        drawn = func(*args, **kwargs | {"dtype": torch.float32, "device": "cpu"})
        return drawn.to(kwargs.get("device") or "cpu", kwargs.get("dtype") or torch.get_default_dtype())


class _KeepWide(_SameDraws):
    """Model code asks for float32 to gain precision, which in a float64 run would lose it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = torch.Tensor.double if func is torch.Tensor.float else func
        # Nearly every operation has nothing to widen, and this runs for each.
        if not kwargs and torch.dtype not in map(type, args) and func not in _RANDOM:
            return func(*args)
        kwargs = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return super().__torch_function__(func, types, tuple(map(_widened, args)), kwargs)


def _widened(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


def _gumbel_softmax(logits: torch.Tensor, tau: float = 1, hard: bool = False, dim: int = -1, **_: Any) -> torch.Tensor:
    """Its noise depends on the shape alone, since no two splits have drawn as much before it.

    It stays soft, since rounding could change a hard choice.
    """
    uniform = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return ((logits - (-uniform.log()).log().to(logits)) / tau).softmax(dim)
