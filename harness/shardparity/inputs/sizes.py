"""How many rows and tokens a call gets, within what the model takes and what it may cost."""

import contextlib
import copy
import math
from dataclasses import dataclass, replace

from torch import nn

from shardparity import compat
from shardparity.cases.spec import Task
from shardparity.catalog.determinism import batch_norms
from shardparity.catalog.own_inputs import USUAL_LENGTH, OwnInputs
from shardparity.config.settings import Settings
from shardparity.inputs import reshaping
from shardparity.inputs.batch import Batch
from shardparity.inputs.multiples import round_down, round_up
from shardparity.inputs.signature import Signature, is_float
from shardparity.system.errors import UsageError

# Each is a little over a size at which code is known to change its way, and a multiple of 128.
MEDIUM, LONG, VERY_LONG = 384, 1152, 2176
_WITHOUT_FUSION = {LONG: MEDIUM, VERY_LONG: LONG}
_MOST_PATCHES = 32 * 32
# In a speech model's own steps: a tenth of a second, and half a minute.
_FEWEST_FRAMES, _MOST_FRAMES = 5, 1536
LARGE_MODEL, _LARGE_MODELS_TOKENS = 10**7, 64
# In floats: a picture of 224 pixels a side, or Whisper's half minute.
_DEAR_ROW = 2**17
MANY_ROWS = 10


def has_fused_attention(model: nn.Module, implementation: str | None) -> bool:
    has_a_bias = any("relative_attention_bias" in name for name, _ in model.named_parameters())
    return implementation == "sdpa" and not has_a_bias


def within_attention(length: int, is_fused: bool) -> int:
    """Attention that is not fused holds all its scores, which grow with the square of the length."""
    return length if is_fused else _WITHOUT_FUSION.get(length, length)


@dataclass(frozen=True)
class _Limits:
    rows: int
    tokens: int
    """Of all rows together."""
    scale: float
    """Of a sound or a picture, against the batch's own."""


class Sizes:
    def __init__(self, signature: Signature, settings: Settings, own: OwnInputs | None) -> None:
        self._signature, self._settings, self._own = signature, settings, own if own and own.can_vary else None
        self.is_large = sum(weight.numel() for weight in signature.model.parameters()) > LARGE_MODEL
        """Real weights cost a thousand times more a token than tiny ones."""
        self._is_fused = has_fused_attention(signature.model, compat.attention_implementation(signature.model))
        usual = signature.usual
        floats = sum(each.numel() for each in usual.inputs.values() if is_float(each)) // max(1, usual.rows)
        self._has_dear_rows = self.is_large and floats > _DEAR_ROW
        self._has_floats = bool(floats)
        rows = max(2, min(64, 2**18 // max(1, floats)))
        self._limits = self._usual_limits = _Limits(rows, VERY_LONG, scale=math.inf if floats < 2**15 else 1.5)
        if self.is_large:
            # A batch norm over two values gives 1 and -1 whatever they are, so the gradient through it is all noise.
            few = 4 if batch_norms(signature.model) and not self._has_dear_rows else 2
            self._limits = _Limits(rows=few if floats else MANY_ROWS, tokens=_LARGE_MODELS_TOKENS, scale=0.3)

    def for_call(self, rows: int, tokens: int, earlier_kinds: set[str]) -> "Sizes":
        """A large model's first long call, and its first of many texts, are as large as a tiny model's."""
        is_first_long = rows == 1 and tokens >= LONG and "long" not in earlier_kinds
        is_first_of_many = rows >= MANY_ROWS and not self._has_floats and "many-rows" not in earlier_kinds
        if not (is_first_long or is_first_of_many):
            return self
        sizes = copy.copy(self)
        sizes._limits = self._usual_limits
        return sizes

    def rows(self, wanted: int) -> int:
        count = 1 if self._has_dear_rows and wanted < MANY_ROWS else min(wanted, self._limits.rows)
        return round_up(count, self._settings.rows_multiple)

    def length(self, wanted: int) -> int:
        count = within_attention(wanted, self._is_fused)
        # Each choice is a row of its own.
        count = count // 3 if self._signature.task is Task.MULTIPLE_CHOICE and count >= MEDIUM else count
        return round_up(min(count, self._limits.tokens), self._settings.length_multiple)

    def words(self, count: int, rows: int) -> str:
        """Empty where the inputs themselves say how long they are."""
        return f"length {self._within_limits(count, rows)}" if self._own else ""

    def _within_limits(self, count: int, rows: int) -> int:
        signature = self._signature
        most = max(1, self._limits.tokens * signature.replicas // max(signature.replicas, rows))
        return round_down(min(count, most, signature.position_limit or count), self._settings.length_multiple)

    def with_length(self, batch: Batch, count: int, is_even: bool) -> Batch | None:
        """Sound and pictures grow and shrink with it. Unless `is_even`, a decoder's target is about half as long."""
        signature, source = self._signature, self._within_limits(count, batch.rows)
        if self._own:
            return self._own_batch(self._own, batch.rows, source)
        is_even = is_even and (self._is_fused or count < MEDIUM)
        target = source if is_even or count == 1 or "input_ids" not in batch.inputs else source // 2 + 2
        resized = reshaping.with_length(
            batch, signature.tokens, source, round_up(target, self._settings.length_multiple)
        )
        resized = self._with_picture(resized, count) or self._with_sound(resized, count) or resized
        return resized if reshaping.lengths_of(resized.inputs) else None

    def _own_batch(self, own: OwnInputs, rows: int, length: int) -> Batch | None:
        """None if the user's function does not make such inputs."""
        with contextlib.suppress(UsageError):
            return Batch(own.arguments(rows, length, self._settings.seed)).with_labels_apart()
        return None

    def _with_picture(self, batch: Batch, count: int) -> Batch | None:
        if not reshaping.has_pictures(batch):
            return None
        patch, area = self._signature.setting("patch_size", of="image"), batch.inputs["pixel_values"].shape[-2:].numel()
        most = max(1.5, _MOST_PATCHES * patch**2 / area) if type(patch) is int and self._is_fused else 16
        factor = min(max(count / USUAL_LENGTH, 0.3), most, self._limits.scale)
        takes_any_grid = type(patch) is int and self._signature.takes("interpolate_pos_encoding")
        resized = reshaping.with_picture_size(batch, factor, patch if takes_any_grid else None)
        return self._signature.adding(resized, interpolate_pos_encoding=True) or resized

    def _with_sound(self, batch: Batch, count: int) -> Batch | None:
        unit, samples = self._signature.setting("inputs_to_logits_ratio", of="audio"), batch.inputs.get("input_values")
        if type(unit) is not int or samples is None:
            return reshaping.with_duration(batch, min(max(count / USUAL_LENGTH, 0.6), 40, self._limits.scale))
        frames = min(max(count, _FEWEST_FRAMES), _MOST_FRAMES)
        # Most of a further frame makes up for what the convolutions cut off.
        resized = reshaping.with_duration(batch, min((frames * unit + unit - 1) / samples.shape[1], self._limits.scale))
        if resized is None or self._signature.task is not Task.CTC or "labels" not in batch.labels:
            return resized
        # CTC needs up to two frames for each label, also in a row that is padded later.
        most = max(1, resized.inputs["input_values"].shape[1] // unit // 5)
        return replace(resized, labels=resized.labels | {"labels": resized.labels["labels"][:, :most]})
