"""The built-in parallelizer. It uses the public protocol and nothing else."""

from torch import nn

from shardparity.core.errors import PlanError, UsageError, way_out
from shardparity.core.plan import Plan
from shardparity.parallelizers.builtin.pipeline.pipeline import Pipeline, require_enough_layers
from shardparity.parallelizers.protocol import Context

_OPTIONS = ("layers_per_stage", "microbatches")


class BuiltinParallelizer:
    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        if others := [axis for axis in plan.degrees if axis != "pp"]:
            return f"the built-in parallelizer splits along pp alone, not {', '.join(others)}"
        require_enough_layers(model, plan.pp)
        return None

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        for name in context.options:
            if name not in _OPTIONS:
                raise UsageError(f"the built-in parallelize() has no argument '{name}'; {way_out(name, _OPTIONS)}")
        plan = context.plan.replace(**context.options)
        if reason := self.declines(model, plan):
            raise PlanError(f"{reason}; change the plan")
        Pipeline(model, plan, context.mesh.get_group("pp"), context.device, context.example_inputs).install()
        return model

    def deparallelize(self, model: nn.Module, context: Context) -> nn.Module:
        Pipeline.of(model).uninstall()
        return model
