"""Proves that a parallelized model is still the same model.

The names below are the public API. They load on first use, so that importing the package
(as pytest does for the plugin) never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardparity.config.own_models import register_model
    from shardparity.config.plan import Plan
    from shardparity.config.training import Training
    from shardparity.parallelizers.builtin.tensor.lookup import available_policies, policies_for, register_policy
    from shardparity.parallelizers.builtin.tensor.policy import Policy
    from shardparity.parallelizers.pipelined import PipelinedModel
    from shardparity.parallelizers.protocol import Context, Parallelizer
    from shardparity.parallelizers.registry import model_pairs, pipelined_class, register_pipelined
    from shardparity.parallelizers.scheduled import Scheduled
    from shardparity.parallelizers.training.trainer import Trainer
    from shardparity.system.errors import ParityWarning, UsageError
    from shardparity.tensors.weights import Shard
    from shardparity.testing.api import ParityMixin, assert_audit, assert_parity, parametrize_with_cases

__all__ = [
    "Context",
    "Parallelizer",
    "ParityMixin",
    "ParityWarning",
    "PipelinedModel",
    "Plan",
    "Policy",
    "Scheduled",
    "Shard",
    "Trainer",
    "Training",
    "UsageError",
    "assert_audit",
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
    "config.own_models": ["register_model"],
    "config.plan": ["Plan"],
    "config.training": ["Training"],
    "parallelizers.builtin.tensor.lookup": ["available_policies", "policies_for", "register_policy"],
    "parallelizers.builtin.tensor.policy": ["Policy"],
    "parallelizers.pipelined": ["PipelinedModel"],
    "parallelizers.protocol": ["Context", "Parallelizer"],
    "parallelizers.registry": ["model_pairs", "pipelined_class", "register_pipelined"],
    "parallelizers.scheduled": ["Scheduled"],
    "parallelizers.training.trainer": ["Trainer"],
    "system.errors": ["ParityWarning", "UsageError"],
    "tensors.weights": ["Shard"],
    "testing.api": ["ParityMixin", "assert_audit", "assert_parity", "parametrize_with_cases"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
