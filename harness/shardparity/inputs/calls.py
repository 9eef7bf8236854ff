"""Makes a check's further calls for one model, from the rows of its table.

A fault hides in whatever is never varied, and many need two things at once. So a table's few calls together have every
variation, and nearly every pair of them. The plain ones come first, so that a failure can be blamed on few kinds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from shardparity import compat
from shardparity.cases.case import Case
from shardparity.catalog.adapters import is_of_transformers
from shardparity.catalog.attention import wants_an_eager_copy
from shardparity.catalog.own_inputs import OwnInputs
from shardparity.config.call_kinds import TURNS, VARIED, is_skipped
from shardparity.inputs import arguments, reshaping, variations
from shardparity.inputs.batch import Batch
from shardparity.inputs.signature import Signature
from shardparity.inputs.sizes import LONG, Sizes
from shardparity.inputs.ties import has_a_near_tie, routes
from shardparity.inputs.variations import Variation

_TRIES = 5
# These say which split makes the call, and on what, so they go with both halves of it.
_MANNERS = ("no-labels", "eager", "frozen", "load")


class Row(NamedTuple):
    rows: int
    tokens: int
    variations: str
    """In the order of applying. `even` makes a target as long as its source, and `switches` flips every flag."""
    purpose: str = ""
    """The variation without which the call is not made."""


@dataclass(frozen=True)
class Call:
    words: str
    batch: Batch
    kinds: tuple[str, ...] = ()


class Calls:
    def __init__(
        self, case: Case, rows: Sequence[Row], model: nn.Module, batch: Batch, own: OwnInputs | None = None
    ) -> None:
        """In training, replicas are dealt the rows of every call but the long one. Any other call, each makes whole."""
        check, spec, settings, turn = case.traits, case.spec, case.settings, case.turn
        self.made: list[Call] = []
        self.left_out: dict[str, str] = {}
        self._applied: dict[str, list[Variation]] = {}
        if not rows or VARIED in settings.skip_calls:
            return
        batch, self._deals_every_call = batch.with_labels_apart(), settings.rows_multiple > 1
        self._signature = Signature(model, spec, batch, case.plan.replicas if check.trains else 1)
        self._sizes, self._routes = Sizes(self._signature, settings, own), routes(model)
        self._unpadded = reshaping.with_length(batch, self._signature.tokens)
        self._attention = compat.attention_implementation(model)
        self._skipped = {
            *settings.skip_calls,
            *([] if wants_an_eager_copy(model, spec.is_tiny, settings) else ["eager"]),
        }
        # A schedule hands only its last stage's outputs to the loss.
        has_extras = settings.extra_outputs and not (check.trains and case.has_own_schedule)
        self._skipped |= set() if has_extras else {"output_hidden_states", "output_attentions"}
        self._skipped |= {"autocast"} if settings.dtype == "float32" else set()
        # A schedule for a plain module is written around the very arguments that came with it.
        self._skipped |= {"defaults", "no-labels"} if case.has_own_schedule and not is_of_transformers(model) else set()
        # Neighbours mostly need the same split, and each further split costs more than its calls.
        for row in rows if turn is None else rows[turn * len(rows) // TURNS : (turn + 1) * len(rows) // TURNS]:
            self._add(row)
        if check.covers_every_argument and not settings.skip_calls and turn is None:
            given = {name for call in self.made for name in call.batch.labelled}
            unmade = (name for name in arguments.unused(self._signature) if name not in given)
            self.left_out = dict.fromkeys(unmade, "no value is made for this argument")

    def halves(self, call: Call) -> list[Call]:
        """To be made in place of a call that the unsplit model cannot make. Each has half of its variations."""
        if not (applied := self._applied.get(call.words)):
            return []
        manners = [each for each in applied if each.kind in _MANNERS]
        # With no count of rows, a long call would get all those of the usual batch.
        few = variations.rows(self._sizes, 2, self._signature.replicas)
        parts = [each for each in applied if each.kind not in (*_MANNERS, few.kind)]
        halves = (parts[: len(parts) // 2], parts[len(parts) // 2 :]) if len(parts) > 1 else ()
        calls = (self._call([*[few] * ("row" not in half[0].kind), *half, *manners]) for half in halves)
        return [each for each in calls if each]

    def _add(self, row: Row) -> None:
        signature, names = self._signature, row.variations.split()
        replicas = signature.replicas if row.tokens < LONG or self._deals_every_call else 1
        earlier_kinds = {kind for each in self.made for kind in each.kinds}
        sizes = self._sizes.for_call(row.rows, row.tokens, earlier_kinds)
        length = variations.length(sizes, row.tokens, sizes.rows(row.rows) * replicas, "even" in names)
        wanted = [variations.rows(sizes, row.rows, replicas), length]
        names = [name for name in names if not is_skipped(name, self._skipped)]
        wanted += [each for name in names if name != "even" for each in variations.named(signature, name)]
        call = self._call(wanted)
        if call is None or (row.purpose and row.purpose not in call.kinds):
            return
        is_new = set(call.kinds) - earlier_kinds
        if all(call.words != each.words for each in self.made) and (is_new or not self._sizes.is_large):
            self.made.append(call)

    def _call(self, wanted: Sequence[Variation]) -> Call | None:
        for shift in range(_TRIES):
            call = self._from(self._unpadded.rolled(shift), wanted)
            may_tie = call and self._routes and shift < _TRIES - 1 and {"long", "many-rows"} & set(call.kinds)
            if not (call and may_tie and has_a_near_tie(self._signature.model, call.batch)):
                break
        return call

    def _from(self, batch: Batch, wanted: Sequence[Variation]) -> Call | None:
        """With those of the variations that are not skipped, and that the model has."""
        wanted = [each for each in wanted if not is_skipped(each.kind, self._skipped)]
        is_a_copys = any(each.kind == "eager" for each in wanted)
        applied, words = [], []
        for variation in wanted:
            # Only eager attention has weights to return.
            is_possible = variation.kind != "output_attentions" or is_a_copys or self._attention == "eager"
            if is_possible and (changed := variation.apply(batch)):
                batch = changed
                applied.append(variation)
                words.append(variation.words or reshaping.lengths_of(batch.inputs))
        words += [self._attention] if self._attention and not is_a_copys else []
        call = Call(", ".join(words), batch, tuple(each.kind for each in applied))
        self._applied[call.words] = applied
        return call if call.kinds else None
