"""The built-in parallelizer. It uses the public protocol and nothing else."""

from typing import Any

from torch import nn

from shardparity.config.plan import Plan
from shardparity.parallelizers.builtin.composition import Composition
from shardparity.parallelizers.protocol import Context
from shardparity.parallelizers.training.trainer import Trainer
from shardparity.system.errors import PlanError, UsageError, suggestion

_OPTIONS = ("layers_per_stage", "microbatches")
_ATTRIBUTE = "_shardparity_splits"


class BuiltinParallelizer:
    answers_on_every_stage = True

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        return Composition(model, plan).reason_to_decline()

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        for name in context.options:
            if name not in _OPTIONS:
                raise UsageError(f"the built-in parallelize() has no argument '{name}'; {suggestion(name, _OPTIONS)}")
        composition = Composition(model, context.plan.replace(**context.options))
        if reason := composition.reason_to_decline():
            raise PlanError(f"{reason}; change the plan")
        composition.install(context)
        # First, so that copying the model is refused before anything else is tried.
        model.__dict__ = {_ATTRIBUTE: composition, **vars(model)}
        return model

    def deparallelize(self, model: nn.Module, context: Context) -> nn.Module:
        vars(model)[_ATTRIBUTE].uninstall()
        del vars(model)[_ATTRIBUTE]
        return model

    def trainer(self, model: nn.Module, context: Context, **settings: Any) -> Trainer:
        composition: Composition = vars(model)[_ATTRIBUTE]
        return Trainer(model, context, places=composition.places(), schedule=composition.schedule(), **settings)
