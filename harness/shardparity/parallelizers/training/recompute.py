"""Activation recomputation, layer by layer."""

import contextlib
import functools
from collections.abc import Iterator

from torch import nn
from torch.utils.checkpoint import checkpoint

from shardparity.catalog.units import find_units
from shardparity.parallelizers.wrapping import wrap_method


@contextlib.contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Calls that are made meanwhile keep each layer's input alone, and run the layer again in the backward pass."""
    with contextlib.ExitStack() as undo:
        for layer in find_units(model).layer_modules:
            undo.callback(wrap_method(layer, lambda run: functools.partial(checkpoint, run, use_reentrant=False)))
        yield
