"""Gives every replay of a call the random numbers that the script drew, whatever its dtype."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .generators import generators, has_drawn, restore
from .pieces import UnjudgeableError
from .records import Draw

_PURE = "bernoulli rand rand_like randn randn_like randint randint_like randperm normal uniform exponential multinomial"


def _name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__).removesuffix("_")


def _is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


class Drawing(TorchDispatchMode):
    """For the first replay, which starts from the script's generators. `by_rank` are the dropouts of a split call."""

    def __init__(self, device: torch.device, by_rank: list[list[Draw]]) -> None:
        super().__init__()
        self.drawn: list[tuple[str, torch.Tensor]] = []
        self._device = device
        self._sites: Iterator[tuple[Draw, ...]] = zip(*by_rank, strict=False)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(operator)
        if not _is_random(operator):
            return operator(*args, **kwargs)
        before, result = generators(self._device), operator(*args, **kwargs)
        if name not in (*_PURE.split(), "native_dropout"):
            if has_drawn(before, self._device):
                raise UnjudgeableError(f"{name} draws within its kernel, where the numbers cannot be seen")
            return result
        drawn = result[1] if name == "native_dropout" else result
        if name in ("bernoulli", "native_dropout") and (site := next(self._sites, None)):
            drawn = self._joined(site, operator, args, kwargs)
        self.drawn.append((name, drawn.detach().clone()))
        return _with(name, args, result, drawn)

    def _joined(self, site: tuple[Draw, ...], operator: Any, args: Any, kwargs: Any) -> torch.Tensor:
        whole, parts = args[0], []
        axes = [axis for axis, size in enumerate(site[0].shape[: whole.ndim]) if size != whole.shape[axis]]
        for draw in site if axes else site[:1]:
            restore(draw.generators, self._device)
            result = operator(whole.new_ones(draw.shape) if axes else torch.ones_like(whole), *args[1:], **kwargs)
            parts.append(result[1] if isinstance(result, tuple) else result)
        if len(axes) > 1 or (joined := torch.cat(parts, axes[0]) if axes else parts[0]).shape != whole.shape:
            raise UnjudgeableError("the ranks' dropout masks do not join into the unsplit model's")
        return joined


class Repeating(TorchDispatchMode):
    def __init__(self, drawn: list[tuple[str, torch.Tensor]]) -> None:
        super().__init__()
        self._drawn = iter(drawn)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), _name(operator)
        if not (_is_random(operator) and name in (*_PURE.split(), "native_dropout")):
            return result
        first, drawn = next(self._drawn, ("", torch.empty(0)))
        if first != name or drawn.shape != (result[1] if name == "native_dropout" else result).shape:
            raise UnjudgeableError("the unsplit model draws other random numbers in another dtype")
        return _with(name, args, result, drawn)


def _with(name: str, args: Any, result: Any, drawn: torch.Tensor) -> Any:
    if name == "native_dropout":
        return args[0] * drawn * (1 / (1 - args[1]) if args[1] < 1 else 0), drawn
    return result.copy_(drawn)
