"""The parallelizers that come with the package."""

from typing import NamedTuple


class Shipped(NamedTuple):
    target: str
    is_trusted: bool = False
    """It changes nothing but the model that it is given, and treats all models alike."""


DEFAULT_PARALLELIZER = "builtin"
SHIPPED = {
    DEFAULT_PARALLELIZER: Shipped("shardparity.parallelizers.through_registry:ThroughRegistry", is_trusted=True),
    "transformers": Shipped("shardparity.parallelizers.adapters.transformers:Transformers"),
    "torch-tracer": Shipped("shardparity.parallelizers.adapters.torch_tracer:TorchTracer"),
    "deepspeed": Shipped("shardparity.parallelizers.adapters.deepspeed:DeepSpeed"),
}


def is_trusted(name: str) -> bool:
    return name in SHIPPED and SHIPPED[name].is_trusted
