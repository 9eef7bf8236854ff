"""Sizes and widths. Those that were equal, or multiples of a model's width, stay so in every sub-config."""

from collections.abc import Iterable
from typing import Any

from shardparity.catalog.shrinking.growth import Growth
from shardparity.catalog.shrinking.rules import Fields, cap_of, is_integers, is_kind, is_staged, rules

_STAGE_DIVISOR = 8
_LEAST_TO_SHRINK = 32
_MOST_MULTIPLE = 8
_USUAL_WIDTH = 48
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")


class Widths:
    def __init__(self, configs: Iterable[Fields], growth: Growth, width: int | None, is_faithful: bool) -> None:
        """`is_faithful` adds no feature that the config lacks, such as grouped heads."""
        self._growth, self._width, self._is_faithful = growth, width or _USUAL_WIDTH, is_faithful
        self._hidden: dict[int, int] = {}
        self._others: dict[int, int] = {}
        for fields in configs:
            named = self._named(fields)
            for name, value in fields.items():
                if name in named and type(value) is int and value > _LEAST_TO_SHRINK:
                    known = self._hidden if is_kind(name, "hidden") else self._others
                    known.update({value: named[name]} if is_kind(name, "widths") else {})
                elif is_staged(fields) and is_kind(name, "widths") and (is_integers(value) or type(value) is int):
                    self._others |= {each: _divided(each) for each in (value if is_integers(value) else [value])}

    def changes(self, fields: Fields) -> Fields:
        named, staged = self._named(fields), is_staged(fields)
        derived = {name: self._derived(name, value, staged) for name, value in fields.items() if name not in named}
        for name in (name for name in derived if is_kind(name, "key_value_heads") and type(fields[name]) is int):
            names = (name.replace("key_value", "attention"), *_HEADS)
            heads = next((fields[each] for each in names if each != name and type(fields.get(each)) is int), None)
            derived[name] = min(derived[name], 2) if heads and fields[name] < heads else derived[name]
        return named | {name: value for name, value in derived.items() if value is not fields[name]}

    def _derived(self, name: str, value: Any, staged: bool) -> Any:
        if is_kind(name, "kept") or not (type(value) is int or is_integers(value)):
            return value
        if (cap := cap_of(name)) is not None:
            if staged and is_kind(name, "heads"):
                return value
            return min(value, cap) if type(value) is int else type(value)(min(each, cap) for each in value)
        if not is_kind(name, "widths"):
            return value
        if type(value) is int:
            return _divided(value) if staged else self._one(value)
        is_level = not staged and len(set(value)) == 1
        return type(value)(self._one(each) if is_level else _divided(each) for each in value)

    def _one(self, value: int) -> int:
        if value <= _LEAST_TO_SHRINK:
            return value
        if known := self._hidden.get(value) or self._others.get(value):
            return known
        multiples = (k * self._hidden[value // k] for k in range(2, _MOST_MULTIPLE + 1) if value / k in self._hidden)
        return next(multiples, _LEAST_TO_SHRINK)

    def _named(self, fields: Fields) -> Fields:
        staged, sizes = is_staged(fields), {}
        for rule in rules()["sizes"]:
            if ("beside" in rule and not fields.get(rule["beside"])) or not rule.get(
                "in_stages" if staged else "out_of_stages", not staged
            ):
                continue
            size = rule["value"] * self._width // _USUAL_WIDTH if rule.get("scales") else rule["value"]
            size *= (
                self._growth.width
                if rule.get("grows")
                else self._growth.experts
                if rule.get("counts") == "experts"
                else 1
            )
            size = max(size, self._growth.layers) if rule.get("counts") == "layers" else size
            for name in fields.keys() & rule["names"]:
                value = fields[name]
                if type(value) is int:
                    sizes[name] = value if self._is_faithful and value <= 1 else size
                elif value is None and name in rule.get("fills", ()) and not self._is_faithful:
                    sizes[name] = size
                elif is_integers(value) and rule.get("lists"):
                    sizes[name] = type(value)(size if each > 1 else each for each in value)
        heads = next((name for name in _HEADS if name in sizes), None)
        if self._is_faithful and heads and fields.get("num_key_value_heads") == fields[heads]:
            sizes["num_key_value_heads"] = sizes[heads]
        return sizes


def _divided(width: int) -> int:
    is_divisible = width >= _LEAST_TO_SHRINK and width % _STAGE_DIVISOR == 0
    return width // _STAGE_DIVISOR if is_divisible or width > _LEAST_TO_SHRINK * _STAGE_DIVISOR else width
