"""Proves that a parallelized model is still the same model.

The names below are the public API. They load on first use, so that importing the package
(as pytest does for the plugin) never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardparity.core.errors import ParityWarning, UsageError
    from shardparity.core.plan import Plan
    from shardparity.parallelizers.pipelined import PipelinedModel
    from shardparity.parallelizers.protocol import Context, Parallelizer
    from shardparity.parallelizers.registry import model_pairs, pipelined_class, register_pipelined

__all__ = [
    "Context",
    "Parallelizer",
    "ParityWarning",
    "PipelinedModel",
    "Plan",
    "UsageError",
    "model_pairs",
    "pipelined_class",
    "register_pipelined",
]

_HOMES = {
    "Context": "parallelizers.protocol",
    "Parallelizer": "parallelizers.protocol",
    "ParityWarning": "core.errors",
    "PipelinedModel": "parallelizers.pipelined",
    "Plan": "core.plan",
    "UsageError": "core.errors",
    "model_pairs": "parallelizers.registry",
    "pipelined_class": "parallelizers.registry",
    "register_pipelined": "parallelizers.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
