"""Runs an embedding or a projection on some of its rows, through the layer's own `forward`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch

from shardparity.catalog.embedding_and_head import EndLayer, Slot
from shardparity.parallelizers.builtin.patching import first_of, using_attributes, using_weights, with_first
from shardparity.parallelizers.wrapping import Forward


def even_slices(rows: int, count: int) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(rows * index // count for index in range(count + 1))]


def weights_in(layer: EndLayer, rows: range) -> dict[Slot, torch.Tensor]:
    return {slot: slot.weight.narrow(axis, rows.start, len(rows)) for slot, axis in layer.axes.items()}


def take_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Tensor, tuple[Any, ...], dict[str, Any]]:
    """A table's first argument, however it was passed, and the others."""
    if args:
        return args[0], args[1:], kwargs
    first, *others = kwargs
    return kwargs[first], (), {name: kwargs[name] for name in others}


def require_known(ids: torch.Tensor, rows: int) -> None:
    """An id that no slice has would otherwise be embedded as zeros."""
    if bool(((ids < 0) | (ids >= rows)).any()):
        raise IndexError(f"an id is out of range: the embedding has {rows} rows")


def look_up(layer: EndLayer, forward: Forward, ids: torch.Tensor, rows: range, table: Mapping[Slot, Any]) -> Any:
    """The output for the ids within `rows`, which are all that `table` holds, and zeros for the others."""
    if not rows:
        # The output's shape is the layer's to say, so it is given one row to say it with.
        padded = {slot: table[slot] for slot in table.keys() & layer.axes.keys()}
        table = {**table, **{slot: torch.cat([own, own.new_zeros(1, own.shape[1])]) for slot, own in padded.items()}}
    absent = (ids < rows.start) | (ids >= rows.stop)
    padding: Any = layer.module.padding_idx
    own_padding = padding - rows.start if padding is not None and padding in rows else None
    shifted: list[Any] = [(layer.module, "padding_idx", own_padding)]
    # A table may treat some ids apart, as T5Gemma 2's does the end of an image.
    for name, special in vars(layer.module).items():
        if name.endswith(("_token_index", "_token_id")) and type(special) is int:
            shifted.append((layer.module, name, special - rows.start if special in rows else -1))
    with using_weights(table), using_attributes(shifted):
        output = forward((ids - rows.start).masked_fill(absent, 0))
    return with_first(output, first_of(output).masked_fill(absent[..., None], 0))
