"""How users call a model: the ranges of its sizes, and the optional arguments of its signature."""

import inspect
import math
from dataclasses import dataclass
from random import Random
from typing import Any, Self

from shardparity.compat import CACHE_NAMES
from shardparity.selftest.mutants.hosts import Kind

ROWS = (1, 64)
_MOST_TOKENS = 4096
# In the model's own tokens, since a tiny one has smaller patches and strides: 32 to 512 pixels, and 0.1 to 30 seconds.
_PATCHES_A_SIDE = (2, 32)
_FRAMES = (5, 1500)
# The share of calls that give an argument, for each that a witness knows how to make.
SHARES = {
    "attention_mask": 0.75,
    "labels": 0.5,
    "position_ids": 0.3,
    "token_type_ids": 0.5,
    "inputs_embeds": 0.1,
    "use_cache": 0.3,
    "logits_to_keep": 0.15,
    "decoder_input_ids": 0.5,
    "decoder_attention_mask": 0.3,
    "decoder_inputs_embeds": 0.05,
    "encoder_outputs": 0.15,
    "interpolate_pos_encoding": 0.2,
    "num_items_in_batch": 0.4,
    "shift_labels": 0.05,
    "output_hidden_states": 0.1,
    "output_attentions": 0.05,
    "return_dict": 0.1,
} | dict.fromkeys(CACHE_NAMES, 0.3)
# Every model takes these, though newer signatures hide them in `**kwargs`.
_COMMON = ("output_hidden_states", "output_attentions", "return_dict")


def log_uniform(random: Random, low: int, high: int) -> int:
    return min(high, int(math.exp(random.uniform(math.log(low), math.log(high + 1)))))


@dataclass(frozen=True)
class Usage:
    kind: Kind
    main_input: str
    optional: tuple[str, ...]
    lengths: tuple[int, int]
    native_length: int | None
    """That of the only images that the model takes without interpolating."""

    @classmethod
    def of(cls, model: Any, kind: Kind) -> Self:
        config, native = model.config, None
        signature = inspect.signature(model.forward).parameters
        names = [*signature, *_COMMON]
        if "kwargs" in signature:
            # The Trainer counts labels for any model that takes further arguments. Only a decoder shifts them.
            names += inspect.signature(model.loss_function).parameters if kind == "decoder" else ["num_items_in_batch"]
        if kind == "image":
            lengths, native = _PATCHES_A_SIDE, config.image_size // config.patch_size
        elif kind == "audio":
            lengths = _FRAMES
        else:
            is_rotary = any("rotary" in name for name, _ in model.named_modules())
            lengths = (1, _MOST_TOKENS if is_rotary else min(_MOST_TOKENS, config.max_position_embeddings))
        optional = tuple(name for name in dict.fromkeys(names) if name in SHARES)
        return cls(kind, model.main_input_name, optional, lengths, native)

    @property
    def cache_name(self) -> str | None:
        return next((name for name in CACHE_NAMES if name in self.optional and self.kind != "encoder"), None)

    @property
    def masks(self) -> tuple[str, ...]:
        if "attention_mask" not in self.optional:
            return ("none",)
        return ("none", "ones", "right", *(["left"] if self.kind == "decoder" else []))
