"""The calls that each check makes beside its usual ones.

A fault hides in whatever is never varied. So these few calls together have every variation, and the pairs of them that
code is known to branch on.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from shardparity import compat
from shardparity.catalog.steadying import routers
from shardparity.core.calls import VARIED, is_skipped
from shardparity.core.spec import ModelSpec
from shardparity.inputs.batch import Batch
from shardparity.inputs.reshaping import lengths_of
from shardparity.inputs.ties import has_a_near_tie, routes
from shardparity.inputs.variations import Variation, Variations

NO_LABELS = Variation("", "no labels", lambda batch: replace(batch, labels={}) if batch.labels else None)
CACHE = Variation("cache", "a cache")
POSITIONAL = Variation("positional", "a positional argument")
GRAD_MODE = Variation("grad-mode", "gradients enabled")
REPEAT = Variation("repeat", "an earlier shape again", lambda batch: batch.rolled(1))
EVAL_MODE = Variation("eval-mode", "eval mode")
LOAD = Variation("load", "after load_state_dict")
EAGER = Variation("eager", "eager")
FROZEN = Variation("frozen", "a layer frozen")
# Two tokens leave some experts without any, and not the same ones on each replica.
UNUSED_EXPERTS = Variation("unused-experts", "some experts unused")
STATIC_CACHE = Variation("static-cache", "a static cache")
GENERATION_CONFIG = Variation("generation-config", "the model's generation config")
_TRIES = 5
# A call that is made for one of these is pointless without it.
_PURPOSES = {"eager", "load", "repeat", "static-cache", "packed", "4d-mask", "text-only", "unused-experts"}


@dataclass(frozen=True)
class Call:
    words: str
    batch: Batch
    kinds: tuple[str, ...] = ()
    simpler: tuple["Call", ...] = ()
    """To be made instead, if the unsplit model cannot make this one: each of its variations alone."""


@dataclass
class Calls:
    made: list[Call] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)


def calls_for(
    check: str, model: nn.Module, spec: ModelSpec, batch: Batch, replicas: int, skipped: Collection[str]
) -> Calls:
    """In training, replicas are dealt the rows of a call that has enough. Any other call, each makes whole."""
    if check not in _TABLES or VARIED in skipped:
        return Calls()
    # A user's own inputs come with their labels among them.
    labels = {name: value for name, value in batch.inputs.items() if name == "labels"}
    batch = replace(
        batch, inputs={k: v for k, v in batch.inputs.items() if k not in labels}, labels=labels | batch.labels
    )
    vary = Variations(model, spec, batch, replicas if check == "gradients" else 1)
    builders = [_Builder(vary, batch.rolled(shift), model, skipped) for shift in range(_TRIES if routes(model) else 1)]
    every = (_without_ties(row, builders, model) for row in _TABLES[check](vary, model))
    made = list({call.words: call for call in every if call}.values())
    unmade = vary.never_given([call.batch for call in made]) if check == "forward" and not skipped else []
    return Calls(made, dict.fromkeys(unmade, "no value is made for this argument"))


def _without_ties(row: Sequence[Variation], builders: list["_Builder"], model: nn.Module) -> Call | None:
    """Each builder begins with another row."""
    for builder in builders:
        call = builder.build(row)
        is_large = call and {"long", "many-rows"} & set(call.kinds)
        if builder is builders[-1] or not (call and is_large and has_a_near_tie(model, call.batch)):
            break
    return call


def _forward(vary: Variations, _: nn.Module) -> list[list[Variation]]:
    far = [vary.rows(4), vary.length(16), vary.far_positions]
    return [
        [vary.rows(1), vary.length(7), vary.no_mask, NO_LABELS, CACHE],
        far,
        [vary.rows(1), vary.longest(trains=False), vary.no_mask, vary.defaults],
        [vary.rows(64), vary.length(4), vary.padded("right"), vary.argument("num_items_in_batch"), GRAD_MODE],
        [vary.rows(3), vary.length(1), vary.full_mask, NO_LABELS, POSITIONAL, vary.argument("return_dict")],
        [vary.rows(2), vary.length(32), vary.packed, vary.argument("shift_labels")],
        [
            vary.rows(6),
            vary.length(6),
            vary.padded("left"),
            vary.bool_mask,
            vary.embeds,
            vary.argument("logits_to_keep"),
        ],
        [vary.rows(2), vary.length(9), vary.square_mask],
        [vary.rows(2), vary.length(11), vary.padded("right"), vary.no_mask, vary.encoded, *_further_arguments(vary)],
        [vary.rows(2), vary.text_only],
        [*far, REPEAT, NO_LABELS, CACHE],
        [vary.rows(2), vary.length(5), LOAD],
        [vary.rows(1), vary.length(40), vary.no_mask, EAGER],
    ]


def _further_arguments(vary: Variations) -> list[Variation]:
    names = ("is_causal", "encoder_hidden_states", "perm_mask", "head_mask", *vary.switches)
    return [vary.argument(name) for name in names]


def _gradients(vary: Variations, model: nn.Module) -> list[list[Variation]]:
    context = vary.argument("encoder_hidden_states")
    few_tokens = [[vary.rows(1), vary.length(2), UNUSED_EXPERTS]] if routers(model) else []
    return [
        [vary.rows(3), vary.length(16), vary.packed, vary.argument("shift_labels")],
        *few_tokens,
        [vary.rows(1, are_dealt=False), vary.longest(trains=True), vary.no_mask, vary.defaults],
        [vary.rows(64), vary.length(4), vary.padded("right"), vary.unlabelled, vary.argument("num_items_in_batch")],
        [vary.rows(4), vary.length(1), vary.full_mask, NO_LABELS, EVAL_MODE],
        [vary.rows(2), vary.length(8), vary.far_positions, context, vary.embeds, FROZEN],
    ]


def _generate(vary: Variations, _: nn.Module) -> list[list[Variation]]:
    return [
        [vary.rows(1), vary.length(70), vary.no_mask, GENERATION_CONFIG],
        [vary.rows(10), vary.length(4), vary.full_mask, vary.embeds],
        [vary.rows(2), vary.length(9), vary.padded("left"), STATIC_CACHE],
        [vary.rows(2), vary.length(1), EAGER],
    ]


_TABLES = {"forward": _forward, "gradients": _gradients, "generate": _generate}


class _Builder:
    def __init__(self, vary: Variations, batch: Batch, model: nn.Module, skipped: Collection[str]) -> None:
        self._vary, self._batch, self._skipped = vary, vary.unpadded(batch), skipped
        self._attention = compat.attention_implementation(model)

    def build(self, row: Sequence[Variation]) -> Call | None:
        call, applied = self._call(row)
        if call is None or any(each.kind in _PURPOSES and each not in applied for each in row):
            return None
        # What says how the call is made, and not with what, goes with each of the simpler ones.
        manner = [each for each in applied if each in (NO_LABELS, EAGER, FROZEN, LOAD, EVAL_MODE)]
        parts = [each for each in applied if each not in manner]
        rows = ([each] if "row" in each.kind else [self._vary.rows(2), each] for each in parts)
        alone = (self._call([*each, *manner])[0] for each in rows)
        simpler = {each.words: each for each in alone if each and each.words != call.words}
        return replace(call, simpler=tuple(simpler.values()))

    def _call(self, row: Sequence[Variation]) -> tuple[Call | None, list[Variation]]:
        """With those of the variations that are wanted, and that the model has."""
        batch, applied, words = self._batch, [], []
        for variation in row:
            is_wanted = not (variation.kind and is_skipped(variation.kind, self._skipped))
            if is_wanted and (changed := variation.apply(batch)):
                batch = changed
                applied.append(variation)
                words.append(variation.words or lengths_of(batch.inputs))
        kinds = tuple(each.kind for each in applied if each.kind)
        words += [self._attention] if self._attention and EAGER not in applied else []
        return (Call(", ".join(words), batch, kinds) if kinds else None), applied
