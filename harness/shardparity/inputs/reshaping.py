"""A batch with other rows, lengths and padding. Each function returns None where the batch has no such axis."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from shardparity.inputs.batch import IGNORED, Arguments, Batch, ragged_mask

# These run along something else, whatever their shapes happen to be.
_NOT_BY_TOKEN = ("visual_", "entity_", "pixel_", "image_", "input_features", "input_values", "obj_", "qformer_")


@dataclass(frozen=True)
class Tokens:
    """What must be known of a model to rearrange its texts."""

    pad: int = 0
    placeholders: frozenset[int] = frozenset()
    """Each stands for one feature of an image or a sound, so none may be dropped or repeated."""


def with_length(batch: Batch, tokens: Tokens, source: int | None = None, target: int | None = None) -> Batch:
    """Texts of these lengths, or their own, with no padding."""
    for prefix, length in (("", source), ("decoder_", target)):
        if (ids := _ids(batch, prefix)) is not None:
            least = ids.shape[-1] if _has_placeholders(ids, tokens) else 1
            shape = (ids.numel() // ids.shape[-1], max(least, length or ids.shape[-1]))
            batch = rearranged(batch, prefix, torch.ones(shape, dtype=torch.long), tokens)
    return batch


def padded(batch: Batch, tokens: Tokens, side: str) -> Batch | None:
    """Every row but the first is cut short. A decoder's targets are padded on the right in any case."""
    if (name := _series_name(batch)) and "attention_mask" in batch.inputs and side == "right":
        series = batch.inputs[name]
        mask = uneven_mask(*series.shape[:2])
        cut = series * mask.view(*mask.shape, *[1] * (series.ndim - 2))
        batch = replace(batch, inputs=batch.inputs | {name: cut, "attention_mask": mask})
    elif _ids(batch, "") is None or "attention_mask" not in batch.inputs:
        return None
    for prefix in ("", "decoder_"):
        if (ids := _ids(batch, prefix)) is not None and f"{prefix}attention_mask" in batch.inputs:
            length = ids.shape[-1]
            mask = uneven_mask(ids.numel() // length, length)
            if _has_placeholders(ids, tokens):
                mask = F.pad(mask[:, -3:], (length, 0), value=1)
            batch = rearranged(batch, prefix, mask.flip(1) if side == "left" and not prefix else mask, tokens)
    return batch


def without_padding(batch: Batch, tokens: Tokens, sides: Collection[str]) -> Batch:
    """The rows that are padded on one of these sides grow to the full length."""
    if "right" in sides and "attention_mask" in batch.inputs:
        batch = with_duration(batch, 1) or batch
    for prefix in ("", "decoder_"):
        if (ids := _ids(batch, prefix)) is not None:
            real = _fitting(batch.inputs.get(f"{prefix}attention_mask"), ids.shape).flatten(0, -2)
            grows = ~real[:, [0 if side == "left" else -1 for side in sides]].all(1, keepdim=True)
            batch = rearranged(batch, prefix, (real | grows).long(), tokens) if grows.any() else batch
    return batch


def paired(batch: Batch, tokens: Tokens) -> Batch | None:
    """Each row goes on with the next, so that its text has two pictures or sounds. It has no labels."""
    ids = _ids(batch, "")
    if ids is None or ids.ndim != 2 or not _has_placeholders(ids, tokens) or _ids(batch, "decoder_") is not None:
        return None
    both = batch.rows_at(row + step for row in range(batch.rows) for step in (0, 1))
    inputs, flat = {}, set(batch.flat)
    for name, value in both.inputs.items():
        if _fits(batch.inputs[name], ids.shape) and not name.startswith(_NOT_BY_TOKEN):
            value = value.reshape(len(ids), -1, *value.shape[2:])
        elif _fits(batch.inputs[name], ids.shape[:1]):
            flat.add(name)
        inputs[name] = value
    return Batch(inputs, flat=frozenset(flat))


def uneven_mask(rows: int, length: int) -> torch.Tensor:
    """The first row is full, unless it is alone."""
    return ragged_mask(rows, length) if rows > 1 else ragged_mask(2, length)[1:]


def with_duration(batch: Batch, factor: float) -> Batch | None:
    """Sound, or any other series of floats, cut or repeated. It has no padding afterwards."""
    if not (name := _series_name(batch)):
        return None
    series = batch.inputs[name]
    before = series.shape[1]
    real = _fitting(batch.inputs.get("attention_mask"), series.shape[:2])
    # Each repeat is a little shorter than the last, so that no shift along it changes nothing.
    steps = torch.arange(max(1, round(before * factor)))
    places = (steps + (steps // before) ** 2)[None, :] % real.sum(1, keepdim=True).clamp(min=1)
    inputs = {
        key: _taken(value, places) if _fits(value, series.shape[:2]) else value for key, value in batch.inputs.items()
    }
    return replace(batch, inputs=inputs)


def with_picture_size(batch: Batch, factor: float, patch: int | None = None) -> Batch:
    """With about that many times the pixels, and not square. Each side is a multiple of `patch`, if that is given."""
    before = batch.inputs["pixel_values"].shape[-2:]
    unit = patch or (32 if min(before) > 64 else 8)
    height, width = (max(2, round(side * math.sqrt(factor) / unit)) * unit for side in before)
    size = (height + unit * (height == width), width)

    def resized(value: object) -> object:
        if not (isinstance(value, torch.Tensor) and value.ndim > 2 and value.shape[-2:] == before):
            return value
        planes = F.interpolate(value.float().reshape(len(value), -1, *before), size)
        return planes.view(*value.shape[:-2], *size).to(value.dtype)

    inputs, labels = ({name: resized(value) for name, value in each.items()} for each in (batch.inputs, batch.labels))
    return replace(batch, inputs=inputs, labels=labels)


def _ids(batch: Batch, prefix: str) -> torch.Tensor | None:
    ids = batch.inputs.get(f"{prefix}input_ids")
    return ids if isinstance(ids, torch.Tensor) and ids.ndim > 1 else None


def has_pictures(batch: Batch) -> bool:
    """Beside text, another size would need another number of placeholders."""
    return getattr(batch.inputs.get("pixel_values"), "ndim", 0) == 4 and _ids(batch, "") is None


def _has_placeholders(ids: torch.Tensor, tokens: Tokens) -> bool:
    return not tokens.placeholders.isdisjoint(ids.unique().tolist())


def _series_name(batch: Batch) -> str | None:
    """Spectra with no mask along their second axis have their bins there, or a fixed length."""
    if _ids(batch, "") is not None:
        return None
    for name, value in batch.inputs.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim in (2, 3):
            is_masked = _fits(batch.inputs.get("attention_mask"), value.shape[:2])
            is_plain = value.ndim == (2 if name == "input_values" else 3) and name != "input_features"
            return name if is_masked or is_plain else None
    return None


def rearranged(batch: Batch, prefix: str, mask: torch.Tensor, tokens: Tokens) -> Batch:
    """Lays each row's real tokens over the ones of `mask`, and does the same to all that goes with them."""
    ids = batch.inputs[f"{prefix}input_ids"]
    real = _fitting(batch.inputs.get(f"{prefix}attention_mask"), ids.shape).flatten(0, -2)
    places = _places(ids.flatten(0, -2), real, mask, tokens)
    has_decoder = _ids(batch, "decoder_") is not None

    def moved(name: str, value: object) -> object:
        side = "decoder_" if name.startswith("decoder_") or (has_decoder and name in batch.labels) else ""
        if side != prefix or name.startswith(_NOT_BY_TOKEN) or not isinstance(value, torch.Tensor):
            return value
        if name in ("start_positions", "end_positions"):
            return mask.argmax(1) if name == "start_positions" else mask.cumsum(1).argmax(1)
        if name == "labels" and "visual_embeds" in batch.inputs and value.ndim == 2 and value.shape[1] > ids.shape[-1]:
            # The regions follow the tokens in one sequence.
            text, regions = value.tensor_split([ids.shape[-1]], 1)
            return torch.cat([_taken(text, places).masked_fill(mask == 0, IGNORED), regions], 1)
        if not _fits(value, ids.shape):
            return value
        taken = _taken(value.flatten(0, ids.ndim - 2), places)
        if name.endswith("position_ids"):
            taken = (mask.cumsum(1) - 1).clamp(min=0)
        is_void = mask == 0
        if name == "labels":
            # A row's first token after left padding would be predicted from a padded position.
            is_void = is_void | F.pad(is_void[:, :-1], (1, 0))
        is_class = name.endswith("labels") and int(value.max()) > 1
        fill = tokens.pad if name.endswith("input_ids") else IGNORED if is_class or (value < 0).any() else 0
        filled = taken.masked_fill(is_void.view(*mask.shape, *[1] * (taken.ndim - 2)), fill)
        return filled.unflatten(0, ids.shape[:-1])

    inputs, labels = (
        {name: moved(name, value) for name, value in each.items()} for each in (batch.inputs, batch.labels)
    )
    return replace(batch, inputs=inputs, labels=labels)


def _places(ids: torch.Tensor, real: torch.Tensor, mask: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    """Where each token comes from. A row keeps its start and its end token, and grows by tokens drawn from itself."""
    places, chance = torch.zeros_like(mask), torch.Generator().manual_seed(0)
    is_ordinary = ~torch.isin(ids, torch.tensor([*tokens.placeholders, -1]))
    for row, count in enumerate(mask.sum(1).tolist()):
        own = real[row].nonzero()[:, 0] if real[row].any() else torch.arange(ids.shape[1])
        body, pool = own[: min(count, len(own)) - 1], own[:-1][is_ordinary[row, own[:-1]]]
        pool = pool if len(pool) else own
        drawn = pool[torch.randint(len(pool), (count - 1 - len(body),), generator=chance)]
        places[row, mask[row].bool()] = torch.cat([body, drawn, own[-1:]]) if count > 1 else own[:1]
    return places


def _taken(value: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return value[torch.arange(len(value))[:, None], places]


def _fits(value: object, shape: torch.Size) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[: len(shape)] == shape


def _fitting(mask: object, shape: torch.Size) -> torch.Tensor:
    return mask.bool() if isinstance(mask, torch.Tensor) and mask.shape == shape else torch.ones(shape).bool()


def lengths_of(inputs: Arguments) -> str:
    """The sizes that reshaping changes, in words."""
    batch = Batch(inputs)
    counts = [ids.shape[-1] for prefix in ("", "decoder_") if (ids := _ids(batch, prefix)) is not None]
    words = [" and ".join(map(str, counts)) + " tokens"] if counts else []
    if name := _series_name(batch):
        words.insert(0, f"{inputs[name].shape[1]} steps")
    elif has_pictures(batch):
        words.insert(0, "{} by {} pixels".format(*inputs["pixel_values"].shape[-2:]))
    return ", ".join("one token" if each == "1 tokens" else each for each in words)
