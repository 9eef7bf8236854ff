"""The table of checks. A row says all that the rest of the harness knows of one, and `checks/NAME.py` what it does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from shardparity.config.plan import Plan

_BOTH_MODES = (Plan.for_training, Plan.for_inference)


@dataclass(frozen=True)
class Check:
    name: str
    modes: tuple[Callable[[Plan], Plan], ...] = (Plan.for_training,)
    """A plan may have other settings for inference."""
    trains: bool = False
    """It gets a stream of batches and the training settings, and the reference has every replica's rows."""
    has_master_weights: bool = False
    compares_bits: bool = False
    """It keeps to one thread, since several may add in another order each time."""
    needs_model: Literal["any", "decoder", "dropout"] = "any"
    needs_methods: tuple[str, ...] = ()
    needs_shared_folder: bool = False
    on_the_cpu: Literal["not run", "tried", "compared"] = "not run"
    """Beside an accelerator. Checks that use no kernel of their own need not be run there."""
    draws_show_in_float64: bool = False
    """Its float64 run makes every call, so the plain run need not watch for random numbers, which is slow."""
    noise_from: str | None = None
    """The check whose runs measure its noise too. Its module's `measured_by` takes one of those."""
    covers_every_argument: bool = False
    """Its result lists the model's arguments that no call gave."""
    traced_passes: int | None = None
    """How many a diagnosis traces, or None for all. After an update, every value differs a little."""
    diagnoses_first_twin: bool = False
    """Otherwise what is wrong may lie in any of the twins that it splits."""
    has_script: bool = False
    """`fixtures/repro/NAME.txt` shows its failures without the harness."""
    outside_the_core: bool = False
    """The full profile runs it on every model type."""
    quick_every: int = 0
    """If set, it takes no turn in the quick profile and is added to one class in so many, so other ids stay."""
    cost: float = 1.0
    """Against `forward`, on tiny models."""
    copies: float = 8.0
    """The memory that the ranks of a built-in split hold at most, in copies of a checkpoint's weights."""

    def plans(self, plan: Plan) -> list[Plan]:
        return list({str(each): each for each in (mode(plan) for mode in self.modes) if each.splits}.values())


_ROWS = (
    Check("forward", _BOTH_MODES, on_the_cpu="compared", draws_show_in_float64=True, covers_every_argument=True,
          has_script=True, outside_the_core=True, copies=2.59),
    Check("roundtrip", _BOTH_MODES, needs_methods=("deparallelize",), traced_passes=0, diagnoses_first_twin=True,
          outside_the_core=True, compares_bits=True, cost=0.4, copies=1.11),
    Check("gradients", trains=True, on_the_cpu="compared", draws_show_in_float64=True, has_script=True,
          outside_the_core=True, cost=1.5, copies=3.69),
    Check("training", trains=True, has_master_weights=True, draws_show_in_float64=True, traced_passes=1, cost=1.5,
          copies=6.01),
    Check("dropout", trains=True, needs_model="dropout", traced_passes=1, quick_every=25, copies=5.24),
    Check("generate", (Plan.for_inference,), needs_model="decoder", on_the_cpu="tried", draws_show_in_float64=True,
          has_script=True, copies=2.05),
    Check("checkpoint", trains=True, has_master_weights=True, needs_shared_folder=True, draws_show_in_float64=True,
          noise_from="training", traced_passes=1, diagnoses_first_twin=True, cost=2.0, copies=7.67),
)  # fmt: skip
CHECKS = {check.name: check for check in _ROWS}
