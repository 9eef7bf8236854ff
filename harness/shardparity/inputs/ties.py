"""Finds near ties in routing. Among thousands of tokens one is likely, and rounding would then choose the expert."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardparity.catalog.copying import copy_of
from shardparity.inputs.batch import Batch
from shardparity.tensors.calling import call_with

# Of the scores' spread. In float32, rounding moves a score by about a tenth of this.
_LEAST_MARGIN = 1e-5
_TOP_K = {torch.topk, torch.Tensor.topk}
_TOP_ONE = {torch.argmax, torch.Tensor.argmax, torch.max, torch.Tensor.max}


def routes(model: nn.Module) -> bool:
    """In a narrow dtype, every token goes to every expert."""
    weights = model.named_parameters()
    return any("expert" in name and weight.dtype == torch.float32 for name, weight in weights)


def has_a_near_tie(model: nn.Module, batch: Batch) -> bool:
    margins = _Margins()
    # A call that the model cannot make is left out later.
    with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        model, arguments = copy_of(model), batch.to(torch.device("cpu"), torch.float32).labelled
        with margins:
            call_with(model, arguments)
    return margins.least < _LEAST_MARGIN


class _Margins(TorchFunctionMode):
    least = 1.0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _TOP_K or func in _TOP_ONE) and args and args[0].is_floating_point() and args[0].ndim > 1:
            count = 1 if func in _TOP_ONE else kwargs.get("k") or args[1]
            if count < args[0].shape[-1]:
                best = args[0].topk(count + 1).values
                gaps = (best[..., -2] - best[..., -1]) / args[0].nan_to_num(neginf=0).std()
                # An exact tie is between scores that were masked, and every run breaks it alike.
                self.least = min([self.least, *gaps[gaps > 0].sort().values[:1].tolist()])
        return func(*args, **kwargs)
