"""Sets apart what would be equal by chance, where a split that takes the wrong one of two numbers would pass."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from shardparity.catalog.shrinking.rules import Fields, is_kind, is_staged, rules

HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
Types = tuple[str, ...]
"""A config's own model type, and then those of the configs around it."""


@dataclass(frozen=True)
class Apart:
    """For one full-size config. A faithful one is not given a difference that it lacks."""

    fields: Fields
    types: Types
    is_faithful: bool

    def needs_equal(self, what: str) -> bool:
        return not set(self.types).isdisjoint(rules()["equal"].get(what, ()))

    @property
    def hidden(self) -> int | None:
        return self._first(rules()["kinds"]["hidden"])

    @property
    def is_tower(self) -> bool:
        is_sensing = any(is_kind(name, "tower") and value for name, value in self.fields.items())
        return is_sensing and not (self.is_text or is_staged(self.fields) or self.needs_equal("tower_width"))

    @property
    def is_text(self) -> bool:
        return any(is_kind(name, "text") for name in self.fields)

    @property
    def is_grouped(self) -> bool:
        heads = self._first(HEADS)
        if not (heads and self.hidden) or self.fields.get("kv_lora_rank") or self.needs_equal("group_size"):
            return False
        if "num_key_value_heads" in self.fields and not self.is_faithful:
            return True
        return 1 < (self._first(rules()["heads"]["key_value_names"]) or heads) < heads

    @property
    def has_own_head_size(self) -> bool:
        """Whether the heads together are to be wider or narrower than the model."""
        heads, size = self._first(HEADS), self._first(rules()["heads"]["size_names"])
        if not (heads and self.hidden) or self.fields.get("kv_lora_rank"):
            return False
        if self.is_faithful:
            return bool(size and heads * size != self.hidden)
        return bool(size or "head_dim" in self.fields or self._reads_head_dim) and not self.needs_equal("head_size")

    def heads(self, sizes: Fields, width: int, growth: int) -> Fields:
        """`sizes` are those of the plain rules, and `width` is the config's before it grows."""
        rule, changes = rules()["heads"], dict[str, int]()
        if is_staged(self.fields):
            return changes
        size = None
        if self.is_grouped and (self.has_own_head_size or width == rule["wide"]):
            changes |= dict.fromkeys(sizes.keys() & rule["names"], rule["grouped"] * growth)
            shared = (name for name in rule["key_value_names"] if name in sizes or self._first([name]))
            changes |= dict.fromkeys(shared, rule["key_value"] * growth)
            own = rule["grouped_size_of"].get(self.types[0], rule["grouped_size"])
            size = own if self.has_own_head_size else width // rule["grouped"]
        elif self.has_own_head_size:
            count = next(sizes[name] for name in HEADS if name in sizes)
            size = next(each for each in rule["sizes"] if each * count != width * growth)
        if size:
            changes |= dict.fromkeys(sizes.keys() & {*rule["size_names"], *rule["further_size_names"]}, size)
            changes |= {"head_dim": size} if self._reads_head_dim and not self.is_faithful else {}
        return changes

    def pairs(self, sizes: Fields, growth: int) -> Fields:
        sizes = dict(sizes)
        for what, rule in rules()["apart"].items():
            others = [name for name in rule["from"] if name in sizes]
            for name in sizes.keys() & rule["names"] if others else ():
                same = next((other for other in others if self.fields.get(other) == self.fields[name]), None)
                size = rule["value"] * (growth if rule.get("grows") else 1)
                if self.is_faithful and same:
                    sizes[name] = sizes[same]
                elif self.is_faithful or not self.needs_equal(what):
                    sizes[name] = _resized(sizes[name], size)
        return sizes

    def rates(self) -> Fields:
        """Dropout rates that are not zero. Each keeps its value where it can."""
        rule = rules()["dropout"]
        floats = {name: value for name, value in self.fields.items() if type(value) is float}
        rates = {name: rate for name, rate in floats.items() if is_kind(name, "rates") and 0 < rate < 1}
        spare = (rate for rate in rule["spare"] if rate not in rates.values())
        moved: dict[float | str, float] = {}
        for name, rate in rates.items():
            if (key := rate if self.is_faithful else name) not in moved:
                is_free = rate <= rule["most"] and rate not in moved.values()
                moved[key] = rate if is_free else next(spare, min(rate, rule["most"]))
        return {name: moved[rate if self.is_faithful else name] for name, rate in rates.items()}

    @property
    def _reads_head_dim(self) -> bool:
        return self.types[0] in rules()["heads"]["undeclared"]

    def _first(self, names: Collection[str]) -> int | None:
        return next((self.fields[name] for name in names if type(self.fields.get(name)) is int), None)


def _resized(value: Any, size: int) -> Any:
    """A zero or a one stands for a part that is absent."""
    if type(value) is int:
        return size if value > 1 else value
    return type(value)(_resized(each, size) for each in value)
