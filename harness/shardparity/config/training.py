"""The settings that a training program is built from. The defaults suit a short run that is to show faults."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shardparity.config.base import CommaSeparated, Integer, Number, Section, folded
from shardparity.config.functions import function_or
from shardparity.config.samples import Samples

Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]

ELEMENTWISE = ("adamw", "adam", "sgd")
GENTLE = {"learning_rate": 1e-3, "eps": 1e-2}
"""In a narrow dtype, the usual steps part two runs so fast that most updates are blind."""


class Training(Section):
    optimizer: Annotated[str, function_or(*ELEMENTWISE, "muon")] = "adamw"
    after_step: Annotated[str, function_or()] | None = None
    learning_rate: Positive = 3e-3
    weight_decay: Number = Field(0.1, ge=0)
    betas: Annotated[tuple[Fraction, Fraction], CommaSeparated] = (0.9, 0.95)
    # With the usual 1e-8, Adam turns the rounding of a gradient near zero into a full step.
    eps: Positive = 1e-4
    momentum: Fraction = 0.9
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], BeforeValidator(folded)] = "cosine"
    warmup_steps: Integer = Field(1, ge=0)

    steps: Count = 3
    accumulation: Count = 2
    clip: Number = Field(0.5, ge=0)
    """The largest norm of all gradients together. 0 for none."""
    loss_scale: Positive = 256.0
    loss_scale_interval: Count = 1
    """After this many steps with no overflow, the scale doubles."""
    recompute: bool = False
    zero: Integer = Field(0, ge=0, le=3)

    batch_size: Count | None = None
    dataset: Samples | None = None
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] | None = None
    pad: Annotated[Literal["right", "left"] | None, BeforeValidator(folded)] = None
    stage_inputs: tuple[Annotated[tuple[str, ...], CommaSeparated], ...] | None = None

    save_merged: bool = True
    save_async: bool = False
    keep_checkpoints: Count = 2

    @property
    def changes(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def functions(self) -> list[str]:
        """The user's own."""
        return [name for name in (self.optimizer, self.after_step) if name and (":" in name or name.startswith("<"))]

    def rate_at(self, step: int) -> float:
        """`step` counts from 0. The rate reaches zero only after the last step, which could otherwise show nothing."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / (self.warmup_steps + 1)
        progress = min(1, (step - self.warmup_steps) / max(1, self.steps - self.warmup_steps))
        share = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.learning_rate * share[self.lr_schedule]
