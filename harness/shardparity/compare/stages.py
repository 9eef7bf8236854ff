"""A pipeline may leave each stage with the cache of its own layers, which is no fault."""

import re
from collections import defaultdict

import torch

from shardparity.compare.observation import Measured, Observation
from shardparity.config.call_kinds import keyed, unkeyed
from shardparity.config.plan import Plan
from shardparity.tensors.mesh import lines_along

_LAYER = re.compile(r"[\w.]*(cache|past_)[\w.]*\[\d+\]")
_WITHIN_A_CACHE = re.compile(r"type\([\w.]*(cache|past_)\w*\.")


def excuse_other_stages_caches(plan: Plan, references: list[Observation], observations: list[Observation]) -> bool:
    """A stage need not have a layer's cache that another stage of its pipeline answers for. Says if any lacked one."""
    excused = False
    for members in lines_along(plan, "pp") if plan.pp > 1 else ():
        group = [observations[rank] for rank in members]
        layers: dict[str, set[str]] = defaultdict(set)
        every = {name for seen in (references[members[0]], *group) for name in seen.values}
        every = {name for name in every if "cache" in name or "past_" in name}
        # A cache that grows as it is filled has shorter lists where layers are lacking.
        containers = set(filter(_WITHIN_A_CACHE.match, every))
        for name in every:
            if layer := _LAYER.search(name):
                layers[keyed(layer[0], unkeyed(name)[1])].add(name)
        for names in layers.values():
            lacking = [seen for seen in group if not any(_has_data(seen.values.get(name)) for name in names)]
            for seen in lacking if len(lacking) < len(group) else ():
                seen.elsewhere |= names | containers
                excused = True
        for seen in group:
            seen.values = {name: value for name, value in seen.values.items() if name not in seen.elsewhere}
    return excused


def _has_data(value: object) -> bool:
    tensor = value.tensor if isinstance(value, Measured) else value
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel() > 0
