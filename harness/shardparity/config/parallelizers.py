"""What the main process knows of a parallelizer: whether it is shipped, and what it can do."""

from dataclasses import dataclass
from typing import NamedTuple

METHODS = ("parallelize", "from_pretrained", "deparallelize", "save_pretrained", "declines", "trainer")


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
    "lightning": Shipped("shardparity.parallelizers.adapters.lightning:Lightning"),
}


def is_trusted(name: str) -> bool:
    return name in SHIPPED and SHIPPED[name].is_trusted


@dataclass(frozen=True)
class Abilities:
    methods: frozenset[str]
    """Without `trainer` where every stage answers, since the harness can then call the model itself."""
    unsupported_checks: dict[str, str]
    """With the reason for each."""
    classes: tuple[str, ...]
    """The pretrained classes of a registry, which a run takes where no model is named."""
    models: dict[str, bytes]
    """What its module and the imports have registered, pickled."""
    states_multiples: bool = False


def splits_as_it_loads(methods: frozenset[str]) -> bool:
    return "from_pretrained" in methods and "parallelize" not in methods
