"""The fields that speak of layers by position, once there are fewer layers."""

from typing import Any

from shardparity.catalog.shrinking.rules import Fields, is_integers, is_kind, is_staged

DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "decoder_layers")
_USUAL_DEPTH = 4


def layer_changes(fields: Fields, sizes: Fields) -> Fields:
    """`sizes` are the changes so far."""
    if is_staged(fields):
        return {}
    name = next((name for name in DEPTHS if type(fields.get(name)) is int), None)
    before: int | None = fields[name] if name else None
    depth: int = (fields | sizes)[name] if name else _USUAL_DEPTH
    changes: Fields = {}
    for key, value in (fields | sizes).items():
        if is_kind(key, "taps") and is_integers(value):
            changes[key] = _taps(value, depth, counts_from_one=key.endswith("out_indices"))
        elif is_kind(key, "chosen_layers") and is_integers(value):
            changes[key] = _chosen(value, before, depth)
        elif isinstance(value, list | tuple | str) and not is_kind(key, "kept"):
            is_by_layer = len(value) == before and (isinstance(value, list | tuple) or key.endswith("_pattern"))
            if value and name and (is_by_layer or key == "layer_types"):
                is_enough = key != "layer_types" and all(kind in value[:depth] for kind in value)
                changes[key] = value[:depth] if is_enough else _every_kind(value, depth)
    return changes


def _taps(layers: Any, depth: int, counts_from_one: bool) -> list[int]:
    """As many layers as before are read, since each has a module of its own to read it."""
    if all(-depth <= layer < depth for layer in layers):
        return list(layers)
    return list(range(depth)[-len(layers) :] if not counts_from_one else range(1, depth + 1)[-len(layers) :])


def _chosen(layers: Any, before: int | None, depth: int) -> list[int]:
    if len(layers) == before:
        return list(range(depth))
    return list(layers) if max(layers) < depth - 1 else list(range(1, depth, 2))


def _every_kind(by_layer: Any, depth: int) -> Any:
    kinds = [kind for index, kind in enumerate(by_layer) if kind not in by_layer[:index]]
    cycled = [kinds[index % len(kinds)] for index in range(depth)]
    return "".join(cycled) if isinstance(by_layer, str) else cycled
