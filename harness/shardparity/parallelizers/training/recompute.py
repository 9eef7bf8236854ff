"""Activation recomputation, layer by layer."""

import contextlib
import functools
from collections.abc import Iterator

from torch import nn
from torch.utils.checkpoint import checkpoint

from shardparity.catalog.units import find_units


@contextlib.contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Calls that are made meanwhile keep each layer's input alone, and run the layer again in the backward pass."""
    before = {layer: vars(layer).get("forward") for layer in find_units(model).layer_modules}
    for layer in before:
        vars(layer)["forward"] = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer, own in before.items():
            del vars(layer)["forward"]
            if own is not None:
                vars(layer)["forward"] = own
