"""Watches the random operations of a pass, below whatever function or module asked for them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from shardparity.tensors.shape_inference import is_inferring_shapes

_ATEN = torch.ops.aten
# These are tagged as random for a dropout that they have inside, where it cannot be watched.
_FUSED = ("attention", "rnn", "lstm", "gru")
_MASKING = {_ATEN.mul, _ATEN.mul_, _ATEN.where, _ATEN.masked_fill, _ATEN.masked_fill_}
# Above every rate, and as far below 1 less that rate. It is not a half, so that a jitter around 1 leaves a trace.
_USUAL_QUANTILE = 0.6
_USUAL_DEVIATIONS = 0.25
_MOST_ELEMENTS = 2**18


@dataclass
class Mask:
    """One use of a drawn mask on an activation."""

    marked: NDArray[np.bool_]
    """Flat, and true for the rarer of its two values."""
    shape: tuple[int, ...]
    """The activation's."""
    is_broadcast: bool
    sketch: list[float]
    """A few sums of the activation, by which it is recognised on another rank."""
    is_dense: bool


class _Draws(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            # A DTensor's operation comes back as those on its local tensors.
            return NotImplemented
        result = func(*args, **kwargs or {})
        is_real = _is_random(func) and not isinstance(_noise_of(result), FakeTensor) and not is_inferring_shapes()
        return self._drawn(func, args, kwargs or {}, result) if is_real else result

    def _drawn(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        raise NotImplementedError


class KeepingAll(_Draws):
    """Every draw comes out the same. Dropout then keeps everything and only scales it, which every split does alike."""

    count = 0

    def _drawn(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        name, self.count = func.overloadpacket.__name__.rstrip("_"), self.count + 1
        given = {each.name: each.default_value for each in func._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if name == "native_dropout":
            return result if given["train"] is False else (args[0] / (1 - given["p"]), result[1].fill_(True))
        if name == "bernoulli":
            return result.copy_(torch.as_tensor(given.get("p", args[0])) >= 0.5)
        if name in ("rand", "rand_like", "uniform"):
            low, high = given.get("from", 0.0), given.get("to", 1.0)
            return result.fill_(low + (high - low) * _USUAL_QUANTILE)
        if name in ("randn", "randn_like", "normal"):
            return result.copy_(torch.as_tensor(given.get("mean", 0.0) + given.get("std", 1.0) * _USUAL_DEVIATIONS))
        return result


class Repeating(_Draws):
    """Makes the draws of an earlier pass again, whichever generators they came from."""

    def __init__(self, draws: list[torch.Tensor]) -> None:
        super().__init__()
        self._draws: Iterator[torch.Tensor] = iter(draws)

    def _drawn(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        own = _noise_of(result)
        if not _is_in_backward() and (earlier := next(self._draws, own)).shape == own.shape:
            own.copy_(earlier)
        if func is _ATEN.native_dropout.default and args[2] is not False:
            return args[0] * own / (1 - args[1]), own
        return result


@dataclass
class Pass:
    draws: list[torch.Tensor] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    redrawn: list[Mask] = field(default_factory=list)
    """Drawn during the backward pass, as recomputation does."""


class Watching(_Draws):
    """Follows each draw until it is laid over an activation."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = Pass()
        # For each storage that holds nothing but noise, whether that was drawn in the backward pass.
        self._noise: Any = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_random(func) or not self._noise or types:
            return super().__torch_dispatch__(func, types, args, kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if _is_plain(each)]
        noise = [each for each in tensors if each.untyped_storage() in self._noise]
        others = [each for each in tensors if each.numel() > 1 and each.untyped_storage() not in self._noise]
        is_late = any(self._noise[each.untyped_storage()] for each in noise)
        if noise and others and func.overloadpacket in _MASKING:
            self._note(noise[0], max(others, key=lambda each: each.is_floating_point() and bool(each.any())), is_late)
        result = func(*args, **kwargs or {})
        for tensor in filter(_is_plain, tree_leaves(result)) if noise else ():
            if others:
                self._noise.pop(tensor.untyped_storage(), None)
            else:
                self._noise[tensor.untyped_storage()] = is_late
        return result

    def _drawn(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        noise, is_late = _noise_of(result), _is_in_backward()
        self.seen.draws += [] if is_late else [noise.clone()]
        if func is _ATEN.native_dropout.default:
            self._note(noise, args[0], is_late)
        else:
            self._noise[noise.untyped_storage()] = is_late
        return result

    def _note(self, noise: torch.Tensor, activation: torch.Tensor, is_late: bool) -> None:
        # The backward pass lays the forward pass's masks over gradients, and a pipeline may run code on placeholders.
        if is_late != _is_in_backward() or not activation.is_floating_point() or not activation.isfinite().all():
            return
        own = noise[tuple(slice(None) if stride else slice(1) for stride in noise.stride())].flatten()[:_MOST_ELEMENTS]
        if own.numel() < 2 or not ((own == own.min()) | (own == own.max())).all():
            return
        marked = (own == 0).cpu().numpy()
        values = activation.detach().flatten()[:_MOST_ELEMENTS].double()
        sketch = [float(values.norm()), float(values @ torch.arange(len(values), device=values.device).double().cos())]
        is_broadcast, is_dense = len(own) < len(values), bool(values.count_nonzero() > 0.9 * len(values))
        mask = Mask(marked ^ (marked.mean() > 0.5), tuple(activation.shape), is_broadcast, sketch, is_dense)
        (self.seen.redrawn if is_late else self.seen.masks).append(mask)


@cache
def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags and not any(word in str(func) for word in _FUSED)


def _noise_of(result: Any) -> torch.Tensor:
    """A fused dropout returns its mask second."""
    noise: torch.Tensor = result[-1] if isinstance(result, tuple) else result
    return noise


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
