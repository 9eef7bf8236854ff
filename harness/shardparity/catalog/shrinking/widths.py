"""Sizes and widths. Those that were equal, or multiples of a model's width, stay so in every sub-config."""

from collections.abc import Sequence
from typing import Any

from shardparity.catalog.shrinking.apart import HEADS, Apart
from shardparity.catalog.shrinking.growth import Growth
from shardparity.catalog.shrinking.rules import Fields, cap_of, is_integers, is_kind, is_staged, rules

_STAGE_DIVISOR = 8
_LEAST_TO_SHRINK = 32
_MOST_MULTIPLE = 8
_USUAL_WIDTH = 48


class Widths:
    def __init__(self, configs: Sequence[Apart], growth: Growth, width: int | None, may_widen: bool) -> None:
        """`width` is a recipe's. `may_widen` says that no recipe states sizes which go with the usual one."""
        sized = [config for config in configs if config.hidden and not is_staged(config.fields)]
        text = next((config for config in sized if config.is_text), None)
        is_wide = may_widen and text and text.is_grouped and not text.has_own_head_size
        self._growth, self._width = growth, width or (rules()["heads"]["wide"] if is_wide else _USUAL_WIDTH)
        # A tower that was as wide as the text may have to be.
        towers = {config.hidden for config in sized if config.is_tower and text and not width}
        self._towers = towers - {config.hidden for config in sized if config.is_text}
        self._hidden: dict[int, int] = {}
        self._others: dict[int, int] = {}
        for config in configs:
            fields, named = config.fields, self._named(config)
            for name, value in fields.items():
                if name in named and type(value) is int and value > _LEAST_TO_SHRINK:
                    known = self._hidden if is_kind(name, "hidden") else self._others
                    known.update({value: named[name]} if is_kind(name, "widths") else {})
                elif is_staged(fields) and is_kind(name, "widths") and (is_integers(value) or type(value) is int):
                    self._others |= {each: _divided(each) for each in (value if is_integers(value) else [value])}

    def changes(self, config: Apart) -> Fields:
        fields, named, staged = config.fields, self._named(config), is_staged(config.fields)
        derived = {name: self._derived(name, value, staged) for name, value in fields.items() if name not in named}
        for name in (name for name in derived if is_kind(name, "key_value_heads") and type(fields[name]) is int):
            names = (name.replace("key_value", "attention"), *HEADS)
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

    def _named(self, config: Apart) -> Fields:
        fields, staged, sizes = config.fields, is_staged(config.fields), dict[str, Any]()
        width = rules()["tower_width"] if config.hidden in self._towers else self._width
        for rule in rules()["sizes"]:
            is_beside = "beside" not in rule or fields.get(rule["beside"])
            is_in_place = rule.get("in_stages" if staged else "out_of_stages", not staged)
            if not (is_beside and is_in_place) or (rule.get("limits_text") and not config.is_text):
                continue
            size = self._size(rule, width)
            for name in fields.keys() & rule["names"]:
                value = fields[name]
                if type(value) is int and rule.get("limits_text") and value > 0:
                    sizes[name] = min(value, size)
                elif type(value) is int:
                    sizes[name] = value if config.is_faithful and value <= rule.get("keeps", 1) else size
                elif value is None and name in rule.get("fills", ()) and not config.is_faithful:
                    sizes[name] = size
                elif is_integers(value) and rule.get("lists"):
                    sizes[name] = type(value)(size if each > 1 else each for each in value)
        sizes |= config.heads(sizes, width, self._growth.width)
        heads = next((name for name in HEADS if name in sizes), None)
        if config.is_faithful and heads and fields.get("num_key_value_heads") == fields[heads]:
            sizes["num_key_value_heads"] = sizes[heads]
        return config.pairs(sizes, self._growth.width)

    def _size(self, rule: Fields, width: int) -> int:
        size: int = rule["value"]
        if rule.get("scales"):
            size = size * (self._width if rule["scales"] == "text" else width) // _USUAL_WIDTH
        if rule.get("counts") == "layers":
            return max(size, self._growth.layers)
        if rule.get("counts") == "experts":
            return size * self._growth.experts
        return size * self._growth.width if rule.get("grows") else size


def _divided(width: int) -> int:
    is_divisible = width >= _LEAST_TO_SHRINK and width % _STAGE_DIVISOR == 0
    return width // _STAGE_DIVISOR if is_divisible or width > _LEAST_TO_SHRINK * _STAGE_DIVISOR else width
