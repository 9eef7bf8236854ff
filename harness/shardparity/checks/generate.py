"""The split model generates the unsplit model's tokens, from the same logits at every step.

Each run is steered by the scores of the plain reference run. So all runs take the same path, a near tie cannot part
them, and a twin is judged on its own logits for the same prefixes.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import LogitsProcessor, LogitsProcessorList

from shardparity.catalog.adapters import base_of
from shardparity.catalog.determinism import without_router_loss
from shardparity.compare.observation import Measured, Observation
from shardparity.compare.padding import padded_rows
from shardparity.config.call_kinds import keyed
from shardparity.inputs.batch import Arguments, Request
from shardparity.inputs.calls import Call, Row
from shardparity.inputs.derived import prompts
from shardparity.inputs.placeholders import marks_of_modalities
from shardparity.inputs.reshaping import with_length
from shardparity.inputs.signature import Signature
from shardparity.parallelizers.loading import PlainFunction
from shardparity.parallelizers.training.merged import pretrained_within
from shardparity.subjects.choices import Choice
from shardparity.subjects.subject import Subject
from shardparity.subjects.twin import Twin
from shardparity.system.errors import ParityWarning, UnavailableError, UnsupportedError
from shardparity.system.seeds import derive_seed
from shardparity.tensors.host import to_host

CALLS = (
    Row(1, 70, "no-mask generation-config"),
    Row(10, 4, "full-mask inputs_embeds"),
    Row(2, 9, "left-padding static-cache", "static-cache"),
    Row(3, 12, "left-padding search-settings", "search-settings"),
    Row(2, 1, "eager"),
)
_SCORES = Choice[list[torch.Tensor]]("the scores that steer a search")
_STEPS = 5
# For the further calls: the prompt, a step on its cache, and a step on a cache that has grown.
_FEWER_STEPS = 3
_WIDEST_GAP = 4
_SEARCHES: dict[str, dict[str, Any]] = {
    "greedy": {"use_cache": True},
    "uncached": {"use_cache": False},
    "beam": {"use_cache": True, "num_beams": 2, "early_stopping": True},
    "sampled": {"use_cache": True, "do_sample": True},
}
_OPTIONS: dict[str, dict[str, Any]] = {
    # On an accelerator, transformers would compile the model for a static cache.
    "static-cache": {"cache_implementation": "static", "disable_compile": True},
    "search-settings": {
        "repetition_penalty": 1.7,
        "no_repeat_ngram_size": 2,
        "suppress_tokens": [11],
        "bad_words_ids": [[12]],
        "sequence_bias": [[[13], 1.5]],
    },
}


def observe(subject: Subject) -> Observation:
    model: Any = subject.model
    if not (subject.case.spec.task.decodes and getattr(model, "can_generate", bool)()):
        raise UnavailableError(f"{type(model).__name__} does not generate")
    if (multiple := subject.settings.length_multiple) > 1:
        raise UnsupportedError(f"a text grows by one token at a time, and the split takes only multiples of {multiple}")
    seen, tokens = Observation(), _special_tokens(model)
    if not subject.calls.skips("generation-config"):
        # Set before the split, as a checkpoint's is. Each differs from the default, so that losing them shows.
        model.generation_config.update(**tokens, max_new_tokens=_FEWER_STEPS, repetition_penalty=1.3)
    eager = subject.eager_copy()
    own = _Generator(subject, model, tokens, seen, not subject.calls.skips("cache"))
    for name, options in _SEARCHES.items():
        call = subject.usual_call(f"{name} search")
        subject.calls.optionally(seen, call, partial(own.search, name, options))
        own.has_cache &= subject.usual_call("greedy search").words in seen.calls
    subject.calls.optionally(seen, subject.usual_call("sampling"), own.sample_freely)
    if seen.main is None:
        why = next(iter(subject.calls.impossible.values()), "")
        subject.unavailable_if_unsplit(f"the unsplit model cannot generate: {why}")
    for call in subject.calls.without("eager"):
        subject.calls.optionally(seen, call, own.vary)
    if eager is not None and (calls := subject.calls.having("eager")):
        other = _Generator(subject, eager, tokens, seen, own.has_cache)
        for call in calls:
            subject.calls.optionally(seen, call, other.vary)
    return seen


class _Generator:
    """Splits one model, has it generate, and records its tokens and scores."""

    def __init__(
        self, subject: Subject, model: Any, tokens: dict[str, int], seen: Observation, has_cache: bool = True
    ) -> None:
        self._subject, self._tokens, self._seen, self.has_cache = subject, tokens, seen, has_cache
        self._own_generate, self._always = (
            getattr(type(model), "generate", type(base_of(model)).generate),
            without_router_loss(model),
        )
        self._marks = marks_of_modalities(Request(base_of(model), subject.case.spec.task))
        self._text = Signature(model, subject.case.spec, subject.batch).tokens
        twin = subject.split(model)
        within = pretrained_within(twin) if _is_ddp(twin) else None
        self._generate: Any = getattr(twin, "generate", None) or getattr(within, "generate", None)
        if self._generate is None:
            raise UnsupportedError("the parallel model has no generate()")

    def vary(self, call: Call) -> None:
        options = {name: value for kind in call.kinds for name, value in _OPTIONS.get(kind, {}).items()}
        self.search("greedy", {"use_cache": True} | options, call)

    def search(self, name: str, options: dict[str, Any], call: Call) -> None:
        options = options | {"use_cache": options["use_cache"] and self.has_cache}
        steering = _Steering(self._subject, call, self._tokens["eos_token_id"], self._marks, options)
        tokens = self._run(call, **options, logits_processor=LogitsProcessorList([steering]))
        values: dict[str, Any] = {f"{name} tokens": tokens, f"{name} steps": len(steering.logits)}
        if len({logits.shape for logits in steering.logits}) == 1:
            rows = padded_rows(self._prompts(call))
            rows = None if rows is None else rows.repeat_interleave(options.get("num_beams", 1))
            values[f"{name} logits"] = Measured(torch.stack(steering.logits), padded_rows=rows, by_step=True)
        else:
            for step, each in enumerate(steering.logits):
                values[f"{name} logits[{step}]"] = Measured(each, is_later=step > 0)
        self._seen.values |= {keyed(name, call.words): value for name, value in values.items()}
        measured = (key for key, value in self._seen.values.items() if isinstance(value, Measured))
        self._seen.main = next(measured, None)

    def sample_freely(self, call: Call) -> None:
        subject, watcher = self._subject, _Watcher(self._marks)
        options: dict[str, Any] = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 2.0}
        options |= {"min_new_tokens": _STEPS, "use_cache": self.has_cache}
        sampled = self._run(call, seeded_apart=True, **options, logits_processor=LogitsProcessorList([watcher]))
        self._seen.values["sampling takes other tokens than the likeliest"] = watcher.has_strayed
        agree = subject.ranks.agree_in_replica(sampled.tolist())
        # Such a function leaves seeding to the script that calls it, as `parallelize_module` does.
        is_a_function = isinstance(subject, Twin) and isinstance(subject.parallelizer, PlainFunction)
        is_untouched = is_a_function and getattr(self._generate, "__func__", None) is self._own_generate
        if subject.ranks.any(is_untouched and not agree):
            warnings.warn(
                "ranks sample different tokens unless the script seeds them alike", ParityWarning, stacklevel=1
            )
            agree = subject.ranks.agree_in_replica(self._run(call, **options).tolist())
        self._seen.values["ranks that are seeded apart sample the same tokens"] = agree

    def _prompts(self, call: Call) -> Arguments:
        subject, batch = self._subject, call.batch
        # A decoder alone has its prompts padded on the left, unless they are equally long.
        if are_even := "left-padding" in subject.settings.skip_calls and "decoder_input_ids" not in batch.inputs:
            batch = with_length(batch, self._text)
        inputs = batch.to(subject.device, subject.dtype).inputs
        return prompts(inputs, self._tokens["pad_token_id"], are_short=not call.kinds, are_even=are_even)

    def _run(self, call: Call, seeded_apart: bool = False, **options: Any) -> torch.Tensor:
        common = {"num_beams": 1, "do_sample": False, "forced_eos_token_id": None} | self._always
        if "generation-config" not in call.kinds:
            common |= self._tokens | {"max_new_tokens": _FEWER_STEPS if call.kinds else _STEPS}
        with self._subject.running(seeded_apart=seeded_apart), torch.no_grad():
            return to_host(self._generate(**self._prompts(call), **common | options))


def _is_ddp(twin: nn.Module) -> bool:
    """DDP does nothing outside training, so its model may generate without it."""
    return any(isinstance(module, DistributedDataParallel) for module in twin.modules())


def _special_tokens(model: Any) -> dict[str, int]:
    """Rows can only finish apart if there is a token to end them with, and one to fill them."""
    size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None) or 4
    found = {}
    for name, spare in (("eos_token_id", 3), ("pad_token_id", 0)):
        value = getattr(model.generation_config, name, None)
        value = value[0] if isinstance(value, list) and value else value
        found[name] = value if isinstance(value, int) and 0 <= value < size else spare
    return found


def _without(marks: list[int], scores: torch.Tensor) -> torch.Tensor:
    """A model that is fed its own placeholder looks for an image or a sound that is not there, and raises."""
    scores = scores.clone()
    scores[:, [mark for mark in marks if mark < scores.shape[-1]]] = -torch.inf
    return scores


class _Watcher(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, marks: list[int]) -> None:
        self.has_strayed, self._marks = False, marks
        self._likeliest: torch.Tensor | None = None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.has_strayed |= self._likeliest is not None and not torch.equal(ids[:, -1], self._likeliest)
        scores = _without(self._marks, scores)
        self._likeliest = scores.argmax(-1)
        # A model that is sure of every token would give the same ones from any seed.
        return torch.where(scores.isinf(), scores, scores.clamp(min=scores.amax(-1, keepdim=True) - _WIDEST_GAP))


class _Steering(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, subject: Subject, call: Call, end: int, marks: list[int], options: dict[str, Any]) -> None:
        self._subject, self._end, self._marks, self._options = subject, end, marks, options
        own: list[torch.Tensor] = []
        self._scores = subject.calls.choices.settle(_SCORES, own, call.words)
        self._leads = subject.calls.choices.leads and self._scores is own
        self.logits: list[torch.Tensor] = []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        step = len(self.logits)
        self.logits.append(to_host(scores))
        if self._leads:
            self._scores.append(self._choose(step, _without(self._marks, to_host(scores))))
        if step < len(self._scores) and self._scores[step].shape == scores.shape:
            return self._scores[step].to(scores, copy=True)
        return scores

    def _choose(self, step: int, scores: torch.Tensor) -> torch.Tensor:
        """The first replica's first row runs to the end. The others finish earlier, and not together."""
        rows = torch.arange(len(scores)) // self._options.get("num_beams", 1)
        last_steps = torch.where((rows == 0) & (self._subject.ranks.replica == 0), _STEPS, 2 + rows % 2)
        best = scores.amax(-1)
        scores[:, self._end] = torch.where(step % _STEPS >= last_steps, best + 50, -torch.inf)
        if self._options.get("do_sample"):
            chance = torch.Generator().manual_seed(derive_seed(self._subject.settings.seed, f"sample {step}"))
            chosen = torch.multinomial(scores.softmax(-1), 1, generator=chance)
            scores = torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)
        return scores
