"""What the harness asks of torch.compile, where a parallelizer uses it."""

import contextlib
import warnings
from collections.abc import Iterator

from torch._dynamo import config, utils

from shardparity.system.errors import ParityWarning

# Past its limit, torch.compile would run the model uncompiled.
_MOST_SHAPES = 64


@contextlib.contextmanager
def static_shapes() -> Iterator[None]:
    """torch 2.13 cannot trace a DTensor's backward pass for a dynamic length, and it is the check that varies it."""
    compiled_before = utils.counters["stats"]["unique_graphs"]
    with config.patch(automatic_dynamic_shapes=False, recompile_limit=_MOST_SHAPES):
        yield
    if utils.counters["stats"]["unique_graphs"] > compiled_before:
        note = "in training, torch.compile compiled each length anew unless it was given dynamic=True"
        warnings.warn(note, ParityWarning, stacklevel=1)
