"""What a trainer's methods return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Losses:
    mean: float
    """Over all labels of all replicas."""
    microbatches: list[float]
    """This replica's own."""


@dataclass(frozen=True)
class Update:
    norm: float
    """Of all gradients together, before clipping."""
    loss_scale: float
    """For the next step."""
    skipped: bool


@dataclass(frozen=True)
class Step:
    losses: Losses
    update: Update
