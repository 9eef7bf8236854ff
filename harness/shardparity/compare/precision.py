"""Makes runs in different dtypes and on different devices compute the same function."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

_DRAWS = {torch.rand, torch.randn}
_DRAWS_LIKE: dict[Any, Any] = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}
_RANDOM = {*_DRAWS, *_DRAWS_LIKE, F.gumbel_softmax}
Place = tuple[nn.Module, str]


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
    # `to` would drop the imaginary part of a table of rotations.
    buffers = (((module, name), each) for module in model.modules() for name, each in module._buffers.items())
    tables = {place: each for place, each in buffers if each is not None and each.is_complex()}
    for module, name in tables:
        module._buffers[name] = None
    nn.Module.to(model, dtype)
    for (module, name), buffer in (wide | tables).items():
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


def loaded_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[Place, torch.dtype]:
    """For the floating buffers of the transformers models within `model`, had they been loaded in `dtype`."""
    found: dict[Place, torch.dtype] = {}
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel):
            places = {name: place for name, place in _floating(owner).items() if place not in found}
            dtypes = _as_loaded(owner, dtype) if places else {}
            found |= {place: dtypes[name] for name, place in places.items() if name in dtypes}
    return found


def _floating(model: nn.Module) -> dict[str, Place]:
    """Without batch norms: every weight is narrowed, and their statistics cannot be wider than their weights."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        if not isinstance(module, nn.modules.batchnorm._BatchNorm)
        for name, buffer in module._buffers.items()
        if buffer is not None and buffer.is_floating_point()
    }


def _as_loaded(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """A load keeps the dtype that the constructor chose, but for saved buffers that the class wants in float32."""
    if (empty := _empty_like(model, dtype)) is None:
        return {}
    patterns = [*(getattr(empty, "_keep_in_fp32_modules_strict", None) or ())]
    patterns += (getattr(empty, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else ()
    wide = {name for name in empty.state_dict() if any(re.search(each.replace("*", ".*"), name) for each in patterns)}
    buffers = empty.named_buffers(remove_duplicate=False)
    return {name: torch.float32 if name in wide else buffer.dtype for name, buffer in buffers}


def _empty_like(model: Any, dtype: torch.dtype) -> nn.Module | None:
    """A user's subclass may take more than a config, and then the class that it extends stands in."""
    kinds: tuple[Any, ...] = type(model).__mro__
    for kind in kinds:
        if issubclass(kind, PreTrainedModel):
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.device("meta"):
                empty: nn.Module = kind._from_config(
                    copy.deepcopy(model.config), attn_implementation="eager", dtype=dtype
                )
                return empty
    return None
