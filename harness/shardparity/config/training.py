"""The settings that a training program is built from. The defaults suit a short run that is to show faults."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shardparity.config.base import CommaSeparated, Integer, Number, Section, folded
from shardparity.config.functions import function_or
from shardparity.config.samples import Samples
from shardparity.system.errors import UsageError

Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]

ELEMENTWISE = ("adamw", "adam", "sgd")
GENTLE = {"learning_rate": 1e-3, "eps": 1e-2}
"""In a narrow dtype, the usual steps part two runs so fast that most updates are blind."""


class Training(Section):
    """The settings of a `Trainer`, and so of the checks that train.

    In a config it is the `[training]` table, and each key is a flag too, as in `--training optimizer=sgd`. The defaults
    suit a short run that is meant to show faults, and not a real one. In bfloat16 and float16, the checks lower
    `learning_rate` to 0.001 and raise `eps` to 0.01 unless you set them, because larger steps drive two runs apart so
    fast that most updates cannot be judged.
    """

    optimizer: Annotated[str, function_or(*ELEMENTWISE, "muon")] = "adamw"
    """`adamw`, `adam`, `sgd`, `muon`, or your own as `module:factory`. `muon` is `torch.optim.Muon` for the matrices of
    numbered layers, and AdamW for the rest. `factory(model)` returns an optimizer or a list of them, and an optimizer's
    class will do too. In Python, give the function itself. If it has a parameter called `mesh`, it gets the mesh, which
    is None for the unsplit model. There, a `ZeroRedundancyOptimizer` stands for the optimizer that it wraps. Each
    weight's group must have the same settings split and unsplit. The checks keep an optimizer from rounding to 16 bits
    within its step, as Muon does, since the last bit of a gradient would then move the update by a percent.
    """
    after_step: Annotated[str, function_or()] | None = None
    """A function, as `module:function`, that is called with the model after each step, without gradients. It too may
    take `mesh`. A buffer that only this function changes must be equal on every replica.
    """
    learning_rate: Positive = 3e-3
    """The highest learning rate."""
    weight_decay: Number = Field(0.1, ge=0)
    """The optimizer's weight decay."""
    betas: Annotated[tuple[Fraction, Fraction], CommaSeparated] = (0.9, 0.95)
    """The betas of Adam and AdamW."""
    eps: Positive = 1e-4
    """Their epsilon. With the usual 1e-8, Adam turns the rounding of a gradient near zero into a full step."""
    momentum: Fraction = 0.9
    """The momentum of SGD and Muon."""
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], BeforeValidator(folded)] = "cosine"
    """`cosine`, `linear` or `constant`. It runs over `steps`, and a trainer refuses to go on at a rate of zero. With
    your own optimizer, it scales each group's own rate.
    """
    warmup_steps: Integer = Field(1, ge=0)
    """The steps over which the learning rate rises."""

    steps: Count = 3
    """The number of optimizer steps."""
    accumulation: Count = 2
    """Passes per step. A pass is one micro-batch, or in a pipeline the plan's `microbatches`."""
    clip: Number = Field(0.5, ge=0)
    """The largest norm of all gradients together. 0 switches clipping off."""
    loss_scale: Positive = 256.0
    """The first loss scale in float16. An overflow halves it and skips the step. Keep it well below overflowing, where
    rounding would decide which steps are skipped.
    """
    loss_scale_interval: Count = 1
    """After this many steps with no overflow, the scale doubles."""
    recompute: bool = False
    """Keep only each layer's input, and run the layer again in the backward pass."""
    zero: Integer = Field(0, ge=0, le=3)
    """The ZeRO stage. 1 shares the optimizer's state out along `dp`. 2 also keeps each gradient on its owner alone
    between passes. 3 is `fsdp`, and in a check the `dp` ranks join that axis.
    """

    batch_size: Count | None = None
    """Rows per micro-batch on each replica. By default, [as for any input](models.md#inputs)."""
    dataset: Samples | None = None
    """[Samples](#samples) to train a real checkpoint on, taken in order. By default, the run's `samples`."""
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] | None = None
    """The seed for the batches and for dropout. By default, the run's."""
    pad: Annotated[Literal["right", "left"] | None, BeforeValidator(folded)] = None
    """`right` or `left` pads a step's micro-batches to one length: ids with the pad id, labels with -100, and anything
    else that runs along the tokens with 0. A decoder's targets are always padded on the right. The unsplit model's
    inputs are not padded, so `training` fails where padding changes the result, as left padding does under absolute
    positions.
    """
    stage_inputs: tuple[Annotated[tuple[str, ...], CommaSeparated], ...] | None = None
    """For each `pp` rank, the keys that it reads from its micro-batches, such as
    `[["input_ids", "attention_mask"], ["labels"]]`. It need not have the others, since the ranks share what they read.
    Keys that no rank names are dropped.
    """

    save_merged: bool = True
    """Whether a checkpoint also holds the whole model, for `from_pretrained`."""
    save_async: bool = False
    """Whether a checkpoint's shards are written in the background."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints are kept."""

    @property
    def changes(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def functions(self) -> list[str]:
        """The user's own."""
        return [name for name in (self.optimizer, self.after_step) if name and (":" in name or name.startswith("<"))]

    def require_shareable_state(self) -> None:
        if self.zero in (1, 2) and self.optimizer not in ELEMENTWISE:
            raise UsageError(
                f"training.zero works with {', '.join(ELEMENTWISE)}; let your optimizer share its own state out"
            )

    def rate_at(self, step: int) -> float:
        """`step` counts from 0. The rate reaches zero only after the last step, which could otherwise show nothing."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / (self.warmup_steps + 1)
        progress = min(1, (step - self.warmup_steps) / max(1, self.steps - self.warmup_steps))
        share = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.learning_rate * share[self.lr_schedule]
