"""The kinds of call that the checks make, and how a value is tied to the call that gave it."""

import contextlib
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from shardparity.system.errors import suggestion

VARIED = "varied"
"""Stands for every kind that the usual calls do not have."""
EXTRAS = "extras"
"""Stands for all but a text, its mask, its positions and its labels, which a split for training may stop at."""
_EXTRAS = (
    "cache cached-chunk static-cache use_cache output_hidden_states output_attentions return_dict logits_to_keep "
    "inputs_embeds input-gradient encoder_outputs encoder_hidden_states 4d-mask is_causal perm_mask head_mask switches"
)
_USUAL = ("sdpa", "eager", "cache")
KINDS = (
    *("one-row", "few-rows", "many-rows"),
    *("one-token", "short", "long"),
    *("no-mask", "full-mask", "left-padding", "right-padding", "bool-mask", "4d-mask", "packed"),
    *("defaults", "text-only", "several-images", "positional", "far-positions"),
    *("no-labels", "unlabelled", "unused-experts", "two-forwards", "input-gradient"),
    *("cache", "cached-chunk", "static-cache", "generation-config", "search-settings"),
    *("sdpa", "eager", "autocast", "frozen", "grad-mode", "eval-mode", "mode-switch", "repeat", "load"),
)
"""An optional argument of the model is a kind too, under its own name."""
TURNS = 4
"""In the quick profile, this many cases of a check share its varied calls out."""
ADVICE_TO_SKIP = "; if the split is not meant for such calls, add --skip-calls"
_ON_THE_CACHE = " on the cache of "
_SEPARATOR = " @ "


def checked_kind(word: str) -> str:
    kind = word.lower().replace("_", "-")
    if kind in (VARIED, EXTRAS, *KINDS):
        return kind
    if not word.isidentifier():
        raise ValueError(f"'{word}' is no kind of call, and no argument's name; {suggestion(kind, KINDS)}")
    return word


def is_skipped(kind: str, skipped: Collection[str]) -> bool:
    is_an_extra = EXTRAS in skipped and kind in _EXTRAS.split()
    return kind in skipped or is_an_extra or (VARIED in skipped and kind not in _USUAL)


def keyed(name: str, call: str) -> str:
    """Every call has its `logits`. Expectations match the name alone, so they hold whatever calls are made."""
    return f"{name}{_SEPARATOR}{call}" if call else name


def unkeyed(key: str) -> tuple[str, str]:
    """The value's name, and the call in words."""
    name, separator, call = key.rpartition(_SEPARATOR)
    return (name, call) if separator else (key, "")


def on_the_cache(tokens: int, first: str) -> str:
    """A call that goes on from another, in words."""
    return f"{'one token' if tokens == 1 else f'{tokens} tokens'}{_ON_THE_CACHE}{first}"


def first_of_its_cache(call: str) -> str:
    return call.rpartition(_ON_THE_CACHE)[2]


def names_of(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(unkeyed(key)[0] for key in keys))


def how_to_skip(kinds: Collection[str]) -> str:
    if not kinds:
        return ""
    fewer = " (or fewer of these)" if len(kinds) > 1 else ""
    return f"{ADVICE_TO_SKIP} {','.join(kinds)}{fewer}"


def how_to_do_without(missing: Collection[str]) -> str:
    """For a twin that does not return these values."""
    if any(re.search(r"hidden_states|attentions|^output\[", name) for name in missing):
        return f"; if the split is meant to return no hidden states or cache, add --skip-calls {EXTRAS}"
    is_a_cache = any(re.search("past_key_values|cache", name) for name in missing)
    return "; if the split is meant to return no cache, add --skip-calls cache" if is_a_cache else ""


def mark_call(folder: Path, rank: int, number: int, words: str, kinds: Collection[str]) -> None:
    """In a file, since a rank that crashes or hangs cannot say which call it was in. To append is quickest."""
    with contextlib.suppress(OSError), Path(folder, f"calls-{rank}").open("a") as file:
        print(json.dumps([number, words, list(kinds)]), file=file)


class MarkedCall(NamedTuple):
    words: str
    kinds: list[str]

    @property
    def is_varied(self) -> bool:
        return any(kind not in _USUAL for kind in self.kinds)

    def __str__(self) -> str:
        """What to add to a failure's message."""
        return f" [call: {self.words}]{how_to_skip(self.kinds)}" if self.words else ""


NO_CALL = MarkedCall("", [])


def marked_call(folder: Path) -> MarkedCall:
    """A rank that failed is behind those that went on."""
    marks = []
    for path in folder.glob("calls-*"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            marks.append(json.loads(path.read_text().splitlines()[-1]))
    _, words, kinds = min(marks, default=(0, "", []))
    return MarkedCall(words, kinds)
