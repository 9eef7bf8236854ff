"""Whether a checkpoint's cases will fit in memory, worked out from its config before any weights are read."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from shardparity.cases.case import Case
from shardparity.cases.checks import CHECKS
from shardparity.catalog.build import skeleton
from shardparity.config.parallelizers import is_trusted
from shardparity.inputs.sizes import LARGE_MODEL, VERY_LONG
from shardparity.system.errors import UsageError
from shardparity.system.memory import GIB, free_memory
from shardparity.workers.devices import find_devices
from shardparity.workers.models import dtype_of

_A_PROCESS = 0.3 * GIB
# Each is by whether the check trains, which adds gradients and optimizer states. These two count copies of the weights.
_IN_THE_WIDEST_RUN = {False: 1, True: 8}
_ON_A_RANK = {False: 1, True: 6}
# The figures below are fitted to what `benchmarks/real_weights.py` measures.
# Copies of the largest weight, on each rank that trains.
_OF_THE_LARGEST = 2
# The logits are kept for the verdict, in every process. In training, those of one call are.
_BYTES_A_LOGIT, _TOKENS_OF_SHORT_CALLS, _LONG_CALLS = 23, 700, 4
# For each position of a picture or a sound, each layer and each unit of the width, over all rows in flight.
_BYTES_AN_ACTIVATION = 1100
# Outside training nothing is kept for a backward pass, but a decoder returns its cache of the encoder's states.
_SHARE_IN_A_CACHE = 0.65
_USUAL_POSITIONS, _USUAL_LAYERS, _USUAL_WIDTH = 200, 12, 768


@dataclass(frozen=True)
class Size:
    parameters: int
    largest: int
    tied: int
    """The parameters that two ends of the model share, and so two stages hold."""
    vocabulary: int
    """Of its head."""
    tokens: int
    """Of its longest call."""
    activations: int
    """Those of texts are too few to count."""
    has_an_encoder: bool

    @classmethod
    def of(cls, model: Any) -> "Size":
        counts, config = [each.numel() for each in model.parameters()], model.config
        named = sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False))
        most = 64 if sum(counts) > LARGE_MODEL else VERY_LONG
        return cls(
            parameters=sum(counts),
            largest=max(counts),
            tied=min(named - sum(counts), max(counts)),
            vocabulary=getattr(model.get_output_embeddings(), "out_features", 0),
            tokens=min(most, _number(config.get_text_config(), "max_position_embeddings", most)),
            activations=_activations(config, model.main_input_name == "input_ids"),
            has_an_encoder=getattr(config, "is_encoder_decoder", False),
        )


def _activations(config: Any, takes_text: bool) -> int:
    def depth(own: Any) -> int:
        return _number(own, "num_hidden_layers", _USUAL_LAYERS) * _number(own, "hidden_size", _USUAL_WIDTH)

    def positions(own: Any) -> int:
        patches = (_number(own, "image_size", 0) // _number(own, "patch_size", 16)) ** 2
        return _number(own, "max_source_positions", patches or _USUAL_POSITIONS)

    towers = [own for name in ("vision_config", "audio_config") if (own := getattr(config, name, None))]
    if not towers:
        return 0 if takes_text else positions(config) * depth(config)
    return sum(positions(own) * (depth(own) + depth(config.get_text_config())) for own in towers)


def _number(config: Any, name: str, otherwise: int) -> int:
    value = getattr(config, name, None)
    return value if type(value) is int and value > 0 else otherwise


def exact_dtypes(cases: list[Case]) -> list[str]:
    """For cases of one checkpoint, the dtype that each is to be judged against."""
    try:
        size = Size.of(skeleton(cases[0].spec))
    except UsageError:
        raise
    except Exception:
        # Loading it will say why.
        return ["float64"] * len(cases)
    return [str(_widest_that_fits(case, size)).removeprefix("torch.") for case in cases]


def _widest_that_fits(case: Case, size: Size) -> torch.dtype:
    may_do_without = case.settings.dtype != "float32" or _is_mapped(case)
    places = _places(case)
    for exact in (torch.float64, torch.float32) if may_do_without else (torch.float64,):
        needs = [(needed(case, size, exact, ranks), free) for ranks, free in places]
        need, free = max(needs, key=lambda each: each[0] - each[1])
        if need <= free:
            return exact
    fewer = " fewer --checks," if case.traits.trains else ""
    raise UsageError(
        f"{case.check} of {case.spec.location} needs about {need / GIB:.1f} GiB for its {size.parameters:,} "
        f"parameters, and {free / GIB:.1f} GiB are free; use{fewer} --shrink for a tiny model with the same features, "
        "or --layers N for the real weights of the first N layers"
    )


def needed(case: Case, size: Size, exact: torch.dtype, ranks: int) -> float:
    """In bytes, for the reference and that many ranks. Weights are read in float32."""
    trains, tested, plan = case.traits.trains, dtype_of(case.settings).itemsize, case.plan
    on_ranks: float = ranks * size.parameters * (4 + _ON_A_RANK[trains] * (4 if trains else tested))
    besides = (1 + ranks) * _A_PROCESS + _for_the_calls(case, size, ranks)
    if not _is_mapped(case):
        return size.parameters * (tested + _IN_THE_WIDEST_RUN[trains] * exact.itemsize) + on_ranks + besides
    # The reference and the ranks take turns. The built-in splits are known to share the weights out.
    copies = case.traits.copies
    if is_trusted(case.settings.parallelizer):
        held = (size.parameters + size.tied * (plan.pp > 1)) * plan.dp * ranks / plan.world_size
        joined = copies * ranks * size.parameters + held * (plan.world_size > plan.pp)
        on_ranks = 4 * (joined if "deparallelize" in case.traits.needs_methods else copies * held)
    on_ranks += 4 * ranks * size.largest * _OF_THE_LARGEST * trains
    # A nudged or widened model is not mapped, so each copy that a training check makes of it counts, beside the file.
    if trains:
        own = CHECKS[case.traits.noise_from or case.check].copies
        unsplit = 4 * size.parameters + exact.itemsize * (1.07 * own * size.parameters + 4 * size.largest)
    else:
        unsplit = exact.itemsize * copies * (0.85 * size.parameters + 1.2 * size.largest)
    return max(on_ranks, unsplit) + besides


def _for_the_calls(case: Case, size: Size, ranks: int) -> float:
    """Ranks that are not stages of a pipeline each have activations of their own."""
    trains = case.traits.trains
    kept = _TOKENS_OF_SHORT_CALLS + _LONG_CALLS * size.tokens if case.traits.covers_every_argument else 0
    logits = size.vocabulary * (size.tokens if trains else kept) * _BYTES_A_LOGIT
    share = 1 if trains else _SHARE_IN_A_CACHE * size.has_an_encoder
    return logits + share * size.activations * _BYTES_AN_ACTIVATION * math.ceil(ranks / case.plan.pp)


def _is_mapped(case: Case) -> bool:
    return case.begins_without_float64 and find_devices(case.settings.device).type == "cpu"


def _places(case: Case) -> list[tuple[int, float]]:
    """This machine and the device of the unsplit runs: how many ranks each has too, and its free bytes."""
    settings, size = case.settings, case.plan.world_size
    ranks = min(size, int(os.environ.get("LOCAL_WORLD_SIZE") or size))
    if settings.memory:
        return [(ranks, settings.memory * GIB)]
    devices = find_devices(settings.device)
    on_device = devices.free_bytes()
    return [
        (ranks, free_memory()),
        *([] if on_device is None else [(math.ceil(ranks / len(devices.indices)), on_device)]),
    ]
