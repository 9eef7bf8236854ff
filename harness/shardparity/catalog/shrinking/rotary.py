"""Keeps each kind of rotary embedding, in the size of the small heads."""

from typing import Any

from shardparity.catalog.shrinking.rules import Fields

_NAMES = ("rope_parameters", "rope_scaling")
_BY_FREQUENCY = ("short_factor", "long_factor")
# Shorter than the texts, so that scaling sets in.
_TRAINED_LENGTH = 8


def rotary_changes(source: Any, values: Fields, is_faithful: bool) -> Fields:
    """`values` are all the fields, as they are to be."""
    hidden, heads = values.get("hidden_size"), values.get("num_attention_heads")
    head = values.get("head_dim") or (hidden // heads if type(hidden) is int and type(heads) is int else None)
    has_sections = "mrope_section" in (getattr(source, "ignore_keys_at_rope_validation", None) or ())

    def fitted(rope: Fields) -> Fields:
        if any(isinstance(value, dict) for value in rope.values()):
            return {kind: fitted(own) if isinstance(own, dict) else own for kind, own in rope.items()}
        share = rope.get("partial_rotary_factor") or values.get("partial_rotary_factor") or 1
        count, changes = (int((head or 0) * share) + 1) // 2, dict[str, Any]()
        if (has_sections and rope) or "mrope_section" in rope:
            parts = len(rope.get("mrope_section") or range(3))
            changes["mrope_section"] = [count // parts + (part < count % parts) for part in range(parts)]
        for name in rope.keys() & _BY_FREQUENCY:
            changes[name] = [rope[name][index * len(rope[name]) // count] for index in range(count)]
        if is_faithful and "original_max_position_embeddings" in rope:
            changes["original_max_position_embeddings"] = _TRAINED_LENGTH
        return rope | changes

    ropes = {name: fitted(values[name]) for name in _NAMES if type(head) is int and isinstance(values.get(name), dict)}
    changes: Fields = {name: rope for name, rope in ropes.items() if rope != values[name]}
    if is_faithful and any(is_dynamic(rope) for rope in ropes.values()):
        changes["max_position_embeddings"] = _TRAINED_LENGTH
    if "original_max_position_embeddings" in values and is_faithful:
        changes["original_max_position_embeddings"] = _TRAINED_LENGTH
    return changes


def is_dynamic(rope: Any) -> bool:
    """Such an embedding is rescaled for texts longer than `max_position_embeddings`."""
    return isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "dynamic"
