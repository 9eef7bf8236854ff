"""Computes embeddings and output projections in slices, one after another."""

import warnings
from functools import partial
from typing import Any

import torch

from shardparity.catalog.embedding_and_head import EndLayer, Ends
from shardparity.config.plan import ENDS, Plan
from shardparity.parallelizers.builtin.patching import Undo, first_of, using_weights, with_first
from shardparity.parallelizers.builtin.rows import even_slices, look_up, require_known, take_ids, weights_in
from shardparity.parallelizers.wrapping import Forward, around
from shardparity.system.errors import ParityWarning


def reason_not_to_slice(ends: Ends, plan: Plan) -> str | None:
    asked = [end for end in ENDS if plan.slices(end) > 1]
    if asked and not any(ends.of(end) for end in asked):
        why = "".join(f"; {path} stays whole, since {reason}" for path, reason in ends.whole.items())
        return f"the model has no {' or '.join(asked)} to compute in slices{why}"
    for layer in ends.layers:
        count, most = plan.slices(layer.end), layer.rows // (plan.tp if layer.is_vocabulary else 1)
        if count > max(most, 1):
            return f"{layer.path} has {layer.rows} rows, too few for {count} slices; up to {most} would work"
    return None


def note_missing_ends(ends: Ends, plan: Plan) -> None:
    for end in ENDS:
        if plan.slices(end) > 1 and not ends.of(end):
            warnings.warn(f"the model has no {end} to compute in slices", ParityWarning, stacklevel=2)


def serialize(layer: EndLayer, count: int, undo: Undo) -> None:
    """The slices are views of whatever weight the layer has when it is called, so ties and other splits hold."""
    if count > 1:
        undo.callback(around(layer.module, partial(_embed if layer.is_table else _project, layer, count)))


def _slices(layer: EndLayer, count: int) -> list[range]:
    slot, axis = next(iter(layer.axes.items()))
    return even_slices(slot.weight.shape[axis], count)


def _embed(layer: EndLayer, count: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    ids, args, kwargs = take_ids(args, kwargs)
    require_known(ids, len(layer.matrix))
    total = None
    for rows in _slices(layer, count):
        output = look_up(layer, lambda own: forward(own, *args, **kwargs), ids, rows, weights_in(layer, rows))
        total = first_of(output) if total is None else total + first_of(output)
    assert total is not None
    return with_first(output, total)


def _project(layer: EndLayer, count: int, forward: Forward, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    parts = []
    for rows in _slices(layer, count):
        with using_weights(weights_in(layer, rows)):
            parts.append(forward(*args, **kwargs))
    return torch.cat(parts, layer.output_axis)
