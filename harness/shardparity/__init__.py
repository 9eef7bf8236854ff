"""Proves that a parallelized model is still the same model.

The names below are the public API. They load on first use, so that importing the package
(as pytest does for the plugin) never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardparity.core.errors import ParityWarning, UsageError
    from shardparity.core.own_models import register_model
    from shardparity.core.plan import Plan
    from shardparity.core.training import Training
    from shardparity.parallelizers.builtin.tensor.lookup import available_policies, policies_for, register_policy
    from shardparity.parallelizers.builtin.tensor.policy import Policy
    from shardparity.parallelizers.pipelined import PipelinedModel
    from shardparity.parallelizers.protocol import Context, Parallelizer, Shard
    from shardparity.parallelizers.registry import model_pairs, pipelined_class, register_pipelined
    from shardparity.parallelizers.training.trainer import Trainer
    from shardparity.testing.api import ParityMixin, assert_parity, parametrize_with_cases

__all__ = [
    "Context",
    "Parallelizer",
    "ParityMixin",
    "ParityWarning",
    "PipelinedModel",
    "Plan",
    "Policy",
    "Shard",
    "Trainer",
    "Training",
    "UsageError",
    "assert_parity",
    "available_policies",
    "model_pairs",
    "parametrize_with_cases",
    "pipelined_class",
    "policies_for",
    "register_model",
    "register_pipelined",
    "register_policy",
]

_HOMES = {
    "Context": "parallelizers.protocol",
    "Parallelizer": "parallelizers.protocol",
    "ParityMixin": "testing.api",
    "ParityWarning": "core.errors",
    "PipelinedModel": "parallelizers.pipelined",
    "Plan": "core.plan",
    "Policy": "parallelizers.builtin.tensor.policy",
    "Shard": "parallelizers.protocol",
    "Trainer": "parallelizers.training.trainer",
    "Training": "core.training",
    "UsageError": "core.errors",
    "assert_parity": "testing.api",
    "available_policies": "parallelizers.builtin.tensor.lookup",
    "model_pairs": "parallelizers.registry",
    "parametrize_with_cases": "testing.api",
    "pipelined_class": "parallelizers.registry",
    "policies_for": "parallelizers.builtin.tensor.lookup",
    "register_model": "core.own_models",
    "register_pipelined": "parallelizers.registry",
    "register_policy": "parallelizers.builtin.tensor.lookup",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
