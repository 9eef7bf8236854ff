"""The model of a case, as the reference and every rank build it."""

import contextlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from shardparity.cases.case import Case
from shardparity.cases.spec import ModelSpec
from shardparity.catalog.build import Built, build
from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import use_every_expert
from shardparity.catalog.shrinking.growth import Growth, growth_for
from shardparity.compare.precision import cast
from shardparity.config.settings import Settings
from shardparity.system.allocator import close_gaps, expect_large_tensors
from shardparity.system.errors import UsageError
from shardparity.system.importing import load_attribute


def dtype_of(settings: Settings) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, settings.dtype)
    return dtype


def build_for(case: Case) -> Built:
    """Rounded to the tested dtype, so that the float64 run starts from the very same numbers."""
    settings = case.settings
    attention = settings.attention or ("eager" if "sdpa" in settings.skip_calls else None)
    key = (case.spec, settings.seed, attention, growth_for(case.plan, case.spec), dtype_of(settings))
    expect_large_tensors(case.spec.is_checkpoint, come_and_go=case.plan.fsdp > 1)
    is_mapped = case.maps_weights and case.weights_folder and case.weights_folder.is_dir()
    if not (case.spec.is_tiny or is_mapped):
        return _build(*key, case.weights_folder)
    kept = _kept(*key, case.weights_folder)
    return Built(copy_of(kept.model), kept.own_inputs, list(kept.notes))


def _build(
    spec: ModelSpec, seed: int, attention: str | None, growth: Growth, dtype: torch.dtype, folder: Path | None
) -> Built:
    built = build(spec, seed, attention, growth, dtype != torch.float32, folder)
    cast(built.model, dtype)
    close_gaps()
    if dtype != torch.float32 and use_every_expert(built.model):
        built.notes.append("every token went to every expert, since rounding would flip the routing in this dtype")
    return built


# Consecutive cases mostly share a model, and one that is tiny or mapped is quicker to copy than to build.
_kept = lru_cache(maxsize=2)(_build)


def arithmetic_of(settings: Settings) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """What the tested device computes under: nothing, unless it is a simulated one."""
    if not settings.simulate:
        return contextlib.nullcontext
    found: Callable[[], Any] = load_attribute(settings.simulate)
    if not (callable(found) and hasattr(found(), "__enter__")):
        raise UsageError(f"{settings.simulate}() is no context manager; name a class such as a TorchDispatchMode")
    return found
