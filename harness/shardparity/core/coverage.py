"""How the built-in tensor parallelism would split a model, as `shardparity list` shows it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorCoverage:
    policies: tuple[str, ...]
    sizes: tuple[int, ...]
    """The degrees that divide the model. A tiny one grows to fit others."""
    share: float | None
    """Of the blocks' weights, what one of two ranks holds. None where two do not divide it."""
    whole: dict[str, list[str]]
    """For each reason, the matrices and layers that stay whole on every rank. `*` stands for any layer's number."""
