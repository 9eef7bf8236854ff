"""Draws mutants until enough have a witness. The weights are a judgement of how often real faults are of each kind."""

from collections.abc import Mapping
from itertools import count
from random import Random
from typing import Any, TypeVar

from shardparity.cases.spec import ModelSpec
from shardparity.results.result import kind_of
from shardparity.selftest.mutants.conditions import STATES
from shardparity.selftest.mutants.hosts import Host
from shardparity.selftest.mutants.mutant import Mutant, Witnessed
from shardparity.selftest.mutants.places import Place, find_places
from shardparity.selftest.mutants.usage import ROWS, SHARES, Usage, log_uniform
from shardparity.selftest.mutants.witness import Witness
from shardparity.system.seeds import derive_seed

Choice = TypeVar("Choice")

_PLACES = {"output": 40, "gradient": 20, "weight": 20, "argument": 20}
_CORRUPTIONS = {"scaled": 30, "zeroed": 15, "half-lost": 10, "bfloat16": 7, "float16": 3}
_ALONG_ROWS = {"last-row-lost": 10}
_ALONG_TOKENS = {"shifted": 13, "last-token-lost": 12}
# A sum taken for a mean or the reverse, over two ranks or eight, and a count that is slightly off.
_FACTORS = {2.0: 30, 0.5: 30, 8.0: 5, 0.125: 5, 0.9: 10, 1.1: 10, 0.99: 5, 1.01: 5}
_NUMBER_OF_CONDITIONS = {0: 30, 1: 55, 2: 15}
_FACTS = {"given": 22, "length": 20, "rows": 12, "mode": 10, "attention": 5, "frozen": 4, "call": 4, "shape": 4}
_TESTS = {"=": 20, ">": 35, "<": 10, "%": 10, "!%": 25}
_BLOCKS = {"rows": (2, 4, 8), "length": (2, 4, 8, 16, 32, 64, 128)}
_SHARE_ON_ONE_RANK = 0.3
_SHARE_IN_EVERY_LAYER = 0.5
_SHARE_DROPPED = 0.6
_FLOATS = ("inputs_embeds", "decoder_inputs_embeds", "pixel_values", "input_values")
_INDICES = ("input_ids", "position_ids", "token_type_ids", "decoder_input_ids", "labels", "shift_labels")


def draw_mutants(spec: ModelSpec, host: Host, seed: int, wanted: int) -> tuple[list[Witnessed], int]:
    """A worker's job. Returns those that count, and how many were discarded. A longer run begins with the same."""
    witness, found = Witness(spec, host.kind, seed), list[Witnessed]()
    outputs, weights = find_places(witness)
    for drawn in count():
        if len(found) == wanted:
            break
        random = Random(derive_seed(seed, f"mutant {drawn} of {host}"))
        mutant = _draw(random, witness.usage, outputs, weights, ranks=max(host.plan.values()))
        if all(mutant != each.mutant for each in found) and (witnessed := witness.find(mutant, random)):
            found.append(witnessed)
    return found, drawn - wanted


def _weighted(random: Random, weights: Mapping[Choice, float]) -> Choice:
    return random.choices(list(weights), list(weights.values()))[0]


def _draw(random: Random, usage: Usage, outputs: list[Place], weights: list[Place], ranks: int) -> Mutant:
    kind = _weighted(random, _PLACES)
    if kind == "argument":
        place, corruptions = _draw_argument(random, usage)
    else:
        place = random.choice(weights if kind == "weight" else outputs)
        corruptions = _CORRUPTIONS | _along_axes(place)
    corruption = _weighted(random, corruptions)
    is_in_every_layer = random.random() < _SHARE_IN_EVERY_LAYER
    fields: dict[str, Any] = {
        "place": kind,
        "target": kind_of(place.name) if is_in_every_layer else place.name,
        "corruption": corruption,
        "factor": _weighted(random, _FACTORS) if corruption == "scaled" else 1,
        "axis": place.tokens if corruption in _ALONG_TOKENS else place.rows if corruption in _ALONG_ROWS else 0,
        "rank": random.randrange(ranks) if random.random() < _SHARE_ON_ONE_RANK else None,
        "when": _draw_conditions(random, usage),
    }
    return Mutant(**fields)


def _along_axes(place: Place) -> dict[str, int]:
    return (_ALONG_ROWS if place.rows is not None else {}) | (_ALONG_TOKENS if place.tokens is not None else {})


def _draw_argument(random: Random, usage: Usage) -> tuple[Place, dict[str, int]]:
    name = _weighted(random, _arguments(usage) | {usage.main_input: 0.5})
    is_a_class = name == "labels" and usage.kind == "image"
    place = Place(name, rows=0, tokens=None if is_a_class else 3 if name == "pixel_values" else 1)
    if name == usage.main_input or random.random() > _SHARE_DROPPED:
        if name in _FLOATS:
            return place, _CORRUPTIONS | _along_axes(place)
        if name in _INDICES or name.endswith("attention_mask"):
            return place, {"zeroed": _CORRUPTIONS["zeroed"]} | _along_axes(place)
        if name == "num_items_in_batch":
            return place, {"scaled": 1}
    return place, {"dropped": 1}


def _arguments(usage: Usage) -> dict[str, float]:
    """A rare argument is used less, but forgotten more, so the weights are flatter than the shares of calls."""
    weights = {name: SHARES[name] ** 0.5 for name in usage.optional}
    if usage.kind == "image" and "attention_mask" in weights:
        weights["attention_mask"] = 0.1
    return weights


def _draw_conditions(random: Random, usage: Usage) -> list[str]:
    facts = dict(_FACTS)
    facts |= {"mask": 12} if usage.kind != "image" else {}
    facts |= {"position": 5} if usage.kind not in ("image", "audio") else {}
    facts |= {"cache": 10} if usage.cache_name else {}
    facts |= {"length": 10, "target_length": 10} if usage.kind == "seq2seq" else {}
    conditions = []
    for _ in range(_weighted(random, _NUMBER_OF_CONDITIONS)):
        fact = _weighted(random, facts)
        del facts[fact]
        conditions.append(_draw_condition(random, usage, fact))
    return conditions


def _draw_condition(random: Random, usage: Usage, fact: str) -> str:
    if fact == "given":
        return f"given{random.choice('++-')}{_weighted(random, _arguments(usage))}"
    if fact == "mask":
        return f"mask={random.choice(usage.masks)}"
    if states := [state for state in STATES if state.startswith(f"{fact}=")]:
        return random.choice(states)
    low, high = ROWS if fact == "rows" else usage.lengths
    if fact == "position":
        return f"position>{log_uniform(random, 1, high - 2)}"
    test = _weighted(random, {test: weight for test, weight in _TESTS.items() if test != "=" or low == 1})
    if test.endswith("%"):
        blocks = _BLOCKS.get(fact, _BLOCKS["length"])
        return f"{fact}{test}{random.choice([block for block in blocks if block <= high])}"
    return f"{fact}=1" if test == "=" else f"{fact}{test}{log_uniform(random, low, high - 1) + (test == '<')}"


class MutantWorker:
    draw = staticmethod(draw_mutants)
