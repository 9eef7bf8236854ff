"""One check of one model under one plan."""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardparity.cases.checks import CHECKS, Check
from shardparity.cases.spec import ModelSpec
from shardparity.config.call_kinds import TURNS
from shardparity.config.plan import Plan, compact
from shardparity.config.settings import Settings
from shardparity.config.training import GENTLE


@dataclass(frozen=True)
class Case:
    spec: ModelSpec
    plan: Plan
    check: str
    options: dict[str, Any]
    """Arguments for `parallelize`."""
    settings: Settings
    methods: frozenset[str] = frozenset()
    """Those of the protocol that the parallelizer has, since the unsplit model must be treated alike."""
    exact: str = "float64"
    """The dtype of the run that the others are judged against."""
    notes: tuple[str, ...] = ()
    turn: int | None = None
    """Which share of the varied calls it makes. None for all."""
    weights_folder: Path | None = None
    """Where the processes of this machine share a checkpoint's weights."""

    @property
    def traits(self) -> Check:
        return CHECKS[self.check]

    @property
    def is_last_turn(self) -> bool:
        """That one has the calls of the split with a frozen layer, and in `forward` those with eager attention."""
        return self.turn in (None, TURNS - 1)

    @property
    def has_own_schedule(self) -> bool:
        """The parallelizer's trainer drives a pipeline, whose last stage alone has the output."""
        return "trainer" in self.methods and self.plan.pp > 1

    @property
    def maps_weights(self) -> bool:
        """Its copies share one file of the weights, until they change them or move to an accelerator."""
        return self.spec.is_checkpoint and self.settings.dtype == "float32"

    @property
    def begins_without_float64(self) -> bool:
        """Real weights in float32 on the CPU get the plain run first, and others as they are needed."""
        settings = self.settings
        is_calibrated = settings.atol is None and settings.rtol is None and not settings.simulate
        return self.maps_weights and is_calibrated

    @property
    def variant(self) -> str:
        """What the run changed about the model's calls, their inputs or the tolerance. Empty for the standard ones."""
        settings, parts = self.settings, []
        if settings.attention:
            parts.append(settings.attention)
        parts += [f"{name}={value:g}" for name in ("atol", "rtol") if (value := getattr(settings, name)) is not None]
        if not settings.extra_outputs:
            parts.append("no-extra-outputs")
        parts += ["hub-kernels"] if settings.hub_kernels else []
        parts += ["lora"] if settings.lora else []
        parts += [f"layers={self.spec.layers}"] if self.spec.layers else []
        parts += ["own-recipe"] if {self.spec.model_type, self.spec.class_name} & settings.recipes.keys() else []
        if self.spec.is_checkpoint and settings.samples.given:
            parts.append("own-samples")
        parts += [
            name if name == "dataset" else f"{name}={compact(value)}" for name, value in self.training_changes.items()
        ]
        return ",".join(parts)

    @property
    def training_changes(self) -> dict[str, Any]:
        """The training settings that were changed, where they bear on this check."""
        training = self.settings.training
        kept = training.model_dump(include=set(GENTLE), exclude_unset=True) if self.settings.dtype != "float32" else {}
        return training.changes | kept if self.traits.trains else {}

    @property
    def id(self) -> str:
        """Stable between runs and machines, since runs are compared by it."""
        options = ",".join(f"{name}={as_json(value)}" for name, value in sorted(self.options.items()))
        parallelizer = self.settings.parallelizer + (f"({options})" if options else "")
        check = self.check + (f"({self.variant})" if self.variant else "")
        model, settings = f"{self.spec.source}:{self.spec}", self.settings
        return f"{model}/{parallelizer}/{self.plan}/{check}/{settings.dtype}/seed{settings.seed}"

    @property
    def microbatches(self) -> int:
        """How many the unsplit model is given in a pass."""
        return self.plan.microbatches_a_pass if self.traits.trains else 1

    @property
    def reference_key(self) -> tuple[Any, ...]:
        """Cases of one run that differ in this cannot share the unsplit model's runs."""
        return self.spec, self.plan.replicas, self.check, self.microbatches, self.turn, self.has_own_schedule

    @property
    def file_name(self) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "-", f"{self.spec.class_name}-{self.plan}-{self.check}")[:100]
        return f"{stem}-{zlib.crc32(self.id.encode()):08x}"


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)
