"""The split model's whole output, on every rank, is the unsplit model's."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import Cache

from shardparity import compat
from shardparity.cases.spec import Task
from shardparity.catalog.adapters import base_of, is_of_transformers
from shardparity.catalog.determinism import without_router_loss
from shardparity.compare.observation import Fault, Measured, Observation, condensed_by_token, main_value
from shardparity.compare.padding import padded_positions, padded_rows
from shardparity.config.call_kinds import VARIED, is_skipped, keyed, on_the_cache
from shardparity.inputs.batch import Arguments, Batch
from shardparity.inputs.calls import Call, Row
from shardparity.inputs.derived import continued
from shardparity.inputs.sizes import LONG, MEDIUM, VERY_LONG
from shardparity.subjects.choices import Choice
from shardparity.subjects.subject import Subject
from shardparity.system.errors import ParityWarning
from shardparity.tensors.calling import call_with, positional
from shardparity.tensors.flattening import OPAQUE, flatten

CALLS = (
    Row(1, 7, "no-mask no-labels cache"),
    Row(4, 16, "full-mask far-positions"),
    Row(1, VERY_LONG, "even no-mask defaults num_items_in_batch"),
    Row(2, 32, "packed shift_labels grad-mode", "packed"),
    Row(2, 9, "4d-mask", "4d-mask"),
    Row(2, 13, "text-only", "text-only"),
    Row(2, 13, "several-images", "several-images"),
    Row(2, 13, "far-positions autocast", "autocast"),
    Row(2, 11, "right-padding no-mask is_causal encoder_hidden_states perm_mask head_mask switches"),
    # Alone, since a hook that reads `input_ids` by name sees nothing of this call.
    Row(2, 3, "right-padding bool-mask positional", "positional"),
    Row(4, 16, "full-mask far-positions repeat no-labels cache", "repeat"),
    Row(64, 2, "no-mask defaults far-positions inputs_embeds num_items_in_batch return_dict grad-mode"),
    Row(1, 8, "full-mask no-labels return_dict"),
    Row(1, 128, "full-mask far-positions logits_to_keep cache"),
    Row(64, 4, "right-padding inputs_embeds cache"),
    Row(1, LONG, "even full-mask inputs_embeds shift_labels num_items_in_batch return_dict"),
    Row(2, LONG, "right-padding far-positions output_hidden_states logits_to_keep cache"),
    Row(2, 5, "load", "load"),
    Row(1, 5, "left-padding bool-mask far-positions encoder_outputs output_hidden_states cache eager"),
    Row(1, 33, "right-padding inputs_embeds output_attentions cache eager"),
    Row(1, MEDIUM, "left-padding defaults inputs_embeds num_items_in_batch output_attentions eager"),
    Row(64, 3, "left-padding far-positions encoder_outputs shift_labels num_items_in_batch return_dict eager"),
    Row(64, 1, "full-mask inputs_embeds logits_to_keep output_hidden_states output_attentions cache eager"),
)
_OVERWRITTEN = Choice[set[str]]("the arguments that the model writes into")
_CHUNK = 3
_LONGER_CHUNK = 128
_EXTRAS = ("output_hidden_states", "output_attentions")


def observe(subject: Subject) -> Observation:
    seen, eager = Observation(), subject.eager_copy() if subject.case.is_last_turn else None
    own = _Caller(subject, subject.model, seen)
    subject.calls.make(seen, subject.usual_call("padded rows"), own.run)
    # Shows whatever is kept from one call to the next, such as a mask.
    other_rows = replace(subject.usual_call("the rows in another order"), batch=subject.batch.rolled(1))
    subject.calls.make(seen, other_rows, lambda call: own.run(call, "other_rows"))
    if subject.ranks.any(seen.absent):
        note = "the pipeline answers on its last stage alone, so hidden states and caches were not asked for"
        warnings.warn(note, ParityWarning, stacklevel=1)
        seen.waived = ("states", "next_step")
    own.with_states()
    # A load comes last, or every further run of a later call would have to repeat it.
    for call in sorted(subject.calls.without("eager"), key=lambda call: "load" in call.kinds):
        own.vary(call)
    if eager is not None:
        other = _Caller(subject, eager, seen)
        other.fields = own.fields
        other.with_states("eager")
        for call in subject.calls.having("eager"):
            other.vary(call)
    return seen


class _Caller:
    """Splits one model, calls it, and records what it returns."""

    def __init__(self, subject: Subject, model: nn.Module, seen: Observation) -> None:
        self._subject, self._seen = subject, seen
        self._takes = list(inspect.signature(base_of(model).forward).parameters)
        self._has_extras = subject.settings.extra_outputs and is_of_transformers(model)
        self._is_eager = compat.attention_implementation(model) == "eager"
        self._cache_name = compat.cache_argument(base_of(model)) if subject.case.spec.task.decodes else None
        self._on_a_cache = without_router_loss(model)
        self.fields: list[str] = []
        """Of the usual call's output."""
        self._twin = subject.split(model)

    def with_states(self, *kinds: str) -> None:
        if self._has_extras and not self._seen.waived:
            call = self._subject.usual_call("padded rows, hidden states", *kinds)
            extras = {"output_hidden_states": True, "output_attentions": self._is_eager}
            skipped = set(self._subject.settings.skip_calls) - {VARIED}
            extras = {name: value for name, value in extras.items() if not is_skipped(name, skipped)}
            extras |= self._caching(not self._subject.calls.skips("cache"))
            call = replace(call, batch=replace(call.batch, inputs=call.batch.inputs | extras, labels={}))
            output = self._subject.calls.optionally(self._seen, call, lambda call: self.run(call, "states"))
            self._continue(call, self._subject.batch, output, () if kinds else (1, _CHUNK))

    def vary(self, call: Call) -> None:
        output = self._subject.calls.optionally(self._seen, call, self.run)
        if "cache" in call.kinds and "repeat" not in call.kinds and not self._seen.waived:
            self._continue(call, call.batch, output, (_LONGER_CHUNK if "long" in call.kinds else _CHUNK, 1))

    def run(self, call: Call, group: str = "", **more: Any) -> Any:
        subject, seen = self._subject, self._seen
        given = call.batch.to(subject.device, subject.dtype).labelled
        # With `cache`, the model decides, as it does for its users.
        has_cache = "cache" in call.kinds and self._has_extras and not seen.waived
        arguments = ({} if has_cache else self._caching(False)) | given | more
        arguments = {name: value for name, value in arguments.items() if not (seen.waived and name in _EXTRAS)}
        is_first = "positional" in call.kinds and self._takes[:1] and self._takes[0] in arguments
        if is_first:
            arguments = {
                positional(name, 0) if name == self._takes[0] else name: each for name, each in arguments.items()
            }
        if "load" in call.kinds:
            self._load_other_weights()
        # The run that measures the noise is wider, and stays so.
        is_cast = "autocast" in call.kinds and subject.dtype.itemsize < 4
        casting = torch.autocast(subject.device.type, subject.dtype) if is_cast else contextlib.nullcontext()
        with subject.running(), casting, torch.set_grad_enabled("grad-mode" in call.kinds):
            output = call_with(self._twin, arguments)
        self.fields = self.fields or (list(output) if isinstance(output, Mapping) else [])
        self._record(call, group, self._by_name(output) if "return_dict" in call.kinds else output, call.batch.labelled)
        seen.main = seen.main or main_value(seen.values)
        seen.absent = seen.absent or (not seen.calls and output is None and subject.ranks.may_be_silent)
        self._record_overwritten(call, group, given)
        return output

    def _continue(self, first: Call, batch: Batch, output: Any, counts: tuple[int, ...]) -> None:
        """On the cache that this very rank returned."""
        inputs, kinds = batch.inputs, tuple(dict.fromkeys((*first.kinds, "cache")))
        for count in counts:
            cache = getattr(output, self._cache_name or "", None)
            if not (self._cache_name and self._has_extras and isinstance(cache, Cache)):
                return
            if count % self._subject.settings.length_multiple or (
                count > 1 and self._subject.calls.skips("cached-chunk")
            ):
                continue
            inputs = continued(inputs, count)
            more: Arguments = {self._cache_name: cache} | self._caching(True) | self._on_a_cache
            states = getattr(output, "encoder_last_hidden_state", None)
            # As in `generate`. Only a tiny model is quick enough to encode again.
            encodes_again = self._subject.case.spec.is_tiny and count == 1
            if states is not None and "encoder_outputs" in self._takes and not encodes_again:
                more["encoder_outputs"] = (states,)
            call = Call(on_the_cache(count, first.words), Batch(inputs), kinds + ("cached-chunk",) * (count > 1))
            output = self._subject.calls.optionally(self._seen, call, partial(self.run, group="next_step", **more))

    def _by_name(self, output: Any) -> Any:
        """A tuple under the names that the usual call gave its values, since expectations go by those."""
        for fields in (self.fields, [name for name in self.fields if name != "loss"]):
            if isinstance(output, tuple) and len(output) == len(fields):
                return dict(zip(fields, output, strict=True)) | {"tuple": True}
        return output

    def _caching(self, wanted: bool) -> Arguments:
        return {"use_cache": wanted} if "use_cache" in self._takes else {}

    @torch.no_grad()
    def _load_other_weights(self) -> None:
        """Halving is exact, and means the same however a weight is cut."""
        state = self._twin.state_dict()
        is_float = (name for name, each in state.items() if torch.is_tensor(each) and each.is_floating_point())
        state.update({name: state[name] / 2 for name in is_float})
        self._twin.load_state_dict(state)

    def _record(self, call: Call, group: str, output: Any, arguments: Arguments) -> None:
        per_token, rows = (
            self._subject.case.spec.task in (Task.QUESTION_ANSWERING, Task.PRETRAINING),
            padded_rows(arguments),
        )
        for path, leaf in flatten(output, group):
            # A cache's layer that holds nothing yet has only its type to compare.
            if isinstance(leaf, str) and leaf.startswith(OPAQUE) and ".layers[" not in path:
                warnings.warn(f"only the type of {leaf} in the output was compared", ParityWarning, stacklevel=1)
            if isinstance(leaf, float):
                leaf = torch.tensor(leaf, dtype=torch.float64)
            value: Any = leaf
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
                leaf = condensed_by_token(leaf) if "long" in call.kinds else leaf
                if call.kinds and leaf.isnan().any():
                    self._subject.unavailable_if_unsplit(f"its {path} holds NaN")
                padded, is_later = padded_positions(leaf, arguments, per_token), group in ("other_rows", "next_step")
                value = Measured(leaf, padded, path.removeprefix(f"{group}."), rows, is_later=is_later)
            self._seen.values[keyed(path if group else _apart(path, call), call.words)] = value

    def _record_overwritten(self, call: Call, group: str, given: Arguments) -> None:
        """The caller may use its tensors again, so a twin may write only into those that the model writes into."""
        subject, key = self._subject, keyed(f"{group}.overwritten arguments".lstrip("."), call.words)
        before = call.batch.to(subject.device, subject.dtype).labelled
        pairs = (
            (name, pair) for name in given for pair in zip(*map(tree_leaves, (given[name], before[name])), strict=True)
        )
        changed = {name for name, (now, then) in pairs if torch.is_tensor(now) and not torch.equal(now, then)}
        names = ", ".join(sorted(changed - subject.calls.choices.settle(_OVERWRITTEN, changed, key)))
        self._seen.values[key] = Fault(f"the call wrote into {names}") if names else None


def _apart(path: str, call: Call) -> str:
    """What a call returns only on request goes into the group that a silent pipeline is not asked for."""
    field = re.search(r"\w+", path.removeprefix("type("))
    is_extra = field and field[0].endswith(("hidden_states", "attentions", *compat.CACHE_NAMES))
    is_asked = not {"cache", *_EXTRAS}.isdisjoint(call.kinds)
    return re.sub(r"^(type\()?", r"\1states.", path) if is_extra and is_asked else path
