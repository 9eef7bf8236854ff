"""A `parallelize_fn` of Lightning's ModelParallelStrategy, on the mesh that Lightning would give it."""

from collections.abc import Callable
from functools import cache

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardparity.config.functions import load_function
from shardparity.config.plan import Plan
from shardparity.parallelizers.protocol import Context
from shardparity.system.errors import UsageError


class Lightning:
    function: Callable[..., nn.Module] | None = None

    def declines(self, model: nn.Module, plan: Plan) -> str | None:
        is_known = plan.degrees.keys() <= {"fsdp", "tp"} and not plan.options
        return None if is_known else "Lightning's mesh has data_parallel and tensor_parallel: use --fsdp and --tp"

    def parallelize(self, model: nn.Module, context: Context) -> nn.Module:
        # A checkpoint is loaded under another plan too, which comes with no options.
        if context.options.keys() == {"parallelize_fn"}:
            self.function = load_function(str(context.options["parallelize_fn"]))
        if self.function is None:
            raise UsageError("name your function, as in --option parallelize_fn=parallelism:parallelize")
        return self.function(model, _renamed(context.mesh, context.plan.fsdp, context.plan.tp))


@cache
def _renamed(mesh: DeviceMesh, replicas: int, tp: int) -> DeviceMesh:
    """It has both dimensions, even one of size 1."""
    return DeviceMesh(
        mesh.device_type, mesh.mesh.view(replicas, tp), mesh_dim_names=("data_parallel", "tensor_parallel")
    )
