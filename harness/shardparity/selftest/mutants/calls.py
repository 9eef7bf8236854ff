"""Draws a call that a user might make, and that meets some conditions. It has no tensors yet."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from shardparity.selftest.mutants.conditions import STATES, Condition, Facts
from shardparity.selftest.mutants.usage import ROWS, SHARES, Usage, log_uniform

Value = TypeVar("Value")
_DRAWS_OF_A_CALL = 3000
_DRAWS_OF_A_FACT = 50_000
_LONGEST_USUAL_EAGER = 256
# Attention scores of one head, over all rows. A call with more would take gigabytes, or minutes.
_MOST_SCORES = {"eager": 2048**2, "sdpa": 2 * 4096**2}
_UNITS = {"image": "patches a side", "audio": "frames"}


class _ImpossibleError(Exception):
    """No value of some fact meets its conditions."""


@dataclass(frozen=True)
class Call:
    facts: Facts
    past: int
    """Tokens in the cache, which the call before puts there."""
    tokens: int
    """That a row's attention spans."""
    seed: int

    @property
    def size(self) -> int:
        return self.facts.rows * self.tokens

    def in_words(self, usage: Usage) -> str:
        facts = self.facts
        words = [f"{facts.rows} x {facts.length} {_UNITS.get(usage.kind, 'tokens')}"]
        words += [f"{facts.target_length} for the decoder"] if facts.target_length else []
        words += [f"on a cache of {self.past}"] if self.past else []
        words += [f"positions up to {facts.position}"] if "position_ids" in facts.given else []
        words += [f"with {' '.join(sorted(facts.given))}"]
        states = [f"{name}={getattr(facts, name)}" for name in ("mask", "mode", "attention", "frozen", "call", "shape")]
        return ", ".join(words + [STATES[state] for state in states if state in STATES])


def draw_calls(random: Random, usage: Usage, conditions: Sequence[Condition], backward: bool, most: int) -> list[Call]:
    calls: list[Call] = []
    with suppress(_ImpossibleError):
        for _ in range(_DRAWS_OF_A_CALL):
            call = _draw(random, usage, conditions, backward)
            if _is_possible(call, usage, backward) and all(each.holds(call.facts) for each in conditions):
                calls.append(call)
            if len(calls) == most:
                break
    return calls


def _draw(random: Random, usage: Usage, conditions: Sequence[Condition], backward: bool) -> Call:
    def meeting(fact: str, draw: Callable[[], Value]) -> Value:
        own = [each for each in conditions if each.fact == fact]
        for _ in range(_DRAWS_OF_A_FACT):
            value = draw()
            if all(each.admits(value) for each in own):
                return value
        raise _ImpossibleError

    def one_of(fact: str, *values: str) -> str:
        return meeting(fact, lambda: random.choice(values))

    def a_length() -> int:
        is_native = usage.native_length and random.random() < 0.5
        return (is_native and usage.native_length) or log_uniform(random, *usage.lengths)

    def some_arguments() -> set[str]:
        return {usage.main_input, *(name for name in usage.optional if random.random() < SHARES[name])}

    given = meeting("given", some_arguments)
    # Few mask an image's patches.
    mask = one_of("mask", *usage.masks, *["none"] * (30 if usage.kind == "image" else 0))
    cache = one_of("cache", "empty", "empty", "empty", *(("one", "several") if usage.cache_name else ()))
    past = 0 if cache == "empty" else a_length()
    is_seq2seq = usage.kind == "seq2seq"
    length = 1 if cache == "one" and not is_seq2seq else meeting("length", a_length)
    target_length = None if not is_seq2seq else 1 if cache == "one" else meeting("target_length", a_length)
    new = target_length or length
    start = a_length() if "position_ids" in given and not past and random.random() < 0.3 else past

    given = _consistent(given, usage, mask, past, length)
    tokens = length**2 if usage.kind == "image" else max(length, past + new)
    is_eager = "output_attentions" in given or (tokens <= _LONGEST_USUAL_EAGER and random.random() < 0.5)
    attention = next((str(each.value) for each in conditions if each.fact == "attention"), None)
    call = "later" if past else one_of("call", "first", "later")
    is_changed = past != new if past else call == "later" and random.random() < 0.5
    facts = Facts(
        given=frozenset(given),
        rows=meeting("rows", lambda: log_uniform(random, *ROWS)),
        length=length,
        target_length=target_length,
        position=start + new - 1,
        mask=mask,
        cache=cache,
        mode="eval" if past else one_of("mode", "train", "train" if backward else "eval", "eval"),
        attention=attention or ("eager" if is_eager else "sdpa"),
        frozen=one_of("frozen", "nothing", "nothing", "something"),
        call=call,
        shape="changed" if is_changed else "same",
    )
    return Call(facts, past, tokens, random.getrandbits(32))


def _consistent(given: set[str], usage: Usage, mask: str, past: int, length: int) -> set[str]:
    """Some arguments need others, and some stand in for others."""
    given = given - {"attention_mask"} | (set() if mask == "none" else {"attention_mask"})
    if past:
        given = given - {"labels"} | {str(usage.cache_name)}
    if "labels" in given:
        given -= {"logits_to_keep", str(usage.cache_name)}
    else:
        given -= {"num_items_in_batch", "shift_labels"}
    if "decoder_inputs_embeds" in given:
        given -= {"decoder_input_ids", "labels", "num_items_in_batch"}
    elif usage.kind == "seq2seq" and "labels" not in given:
        given |= {"decoder_input_ids"}
    if usage.native_length not in (None, length):
        given |= {"interpolate_pos_encoding"}
    if "encoder_outputs" in given:
        return given - {"inputs_embeds", usage.main_input}
    return given - {usage.main_input} if "inputs_embeds" in given else given


def _is_possible(call: Call, usage: Usage, backward: bool) -> bool:
    facts = call.facts
    masked = call.tokens if usage.kind in ("decoder", "image") else facts.length or 0
    return not (
        (facts.position or 0) >= usage.lengths[1]
        or (facts.cache == "several" and (facts.target_length or facts.length) == 1)
        or (facts.mask in ("left", "right") and masked < 2)
        or (facts.attention != "eager" and "output_attentions" in facts.given)
        # Nobody trains on a cache, and a layer that is recomputed would fill it twice.
        or (usage.cache_name in facts.given and (backward or facts.mode == "train"))
        or call.size * call.tokens > _MOST_SCORES[facts.attention]
    )
