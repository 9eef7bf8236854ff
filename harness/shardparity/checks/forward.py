"""The split model's whole output, on every rank, is the unsplit model's."""

import inspect
import warnings
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from shardparity import compat
from shardparity.catalog.steadying import without_router_loss
from shardparity.checks.subject import Subject
from shardparity.compare.observation import OPAQUE, Measured, Observation, flatten, main_value
from shardparity.compare.padding import padded_positions, padded_rows
from shardparity.core.errors import ParityWarning
from shardparity.core.spec import Task
from shardparity.inputs.batch import Arguments


def observe(subject: Subject) -> Observation:
    model, seen = subject.model, Observation()
    takes = inspect.signature(model.forward).parameters
    caching = {"use_cache": True} if "use_cache" in takes else {}
    extras: Arguments = {}
    if subject.settings.extra_outputs and isinstance(model, PreTrainedModel):
        eager = compat.attention_implementation(model) == "eager"
        extras = {"output_hidden_states": True, "output_attentions": eager} | caching
    cache_name = compat.cache_argument(model)
    twin = subject.split(model)

    def run(name: str, arguments: Arguments) -> Any:
        output = subject.call(twin, arguments)
        _record(seen, name, output, arguments, subject.task)
        seen.main = seen.main or main_value(seen.values)
        seen.absent = seen.absent or (not name and output is None and subject.may_be_silent())
        subject.keep(seen)
        return output

    run("", dict.fromkeys(caching, False) | subject.fresh_batch().labelled)
    # Shows whatever is kept from one call to the next, such as a mask.
    run("other_rows", dict.fromkeys(caching, False) | subject.fresh_batch().rolled(1).labelled)
    if subject.on_any_rank(seen.absent):
        note = "the pipeline answers on its last stage alone, so hidden states and caches were not asked for"
        warnings.warn(note, ParityWarning, stacklevel=1)
        seen.waived = ("states", "next_step")
    elif extras:
        inputs = subject.fresh_batch().inputs
        output = subject.optionally("return its hidden states", lambda: run("states", inputs | extras))
        cache = getattr(output, cache_name or "", None)
        if subject.task.decodes and cache_name and isinstance(cache, Cache):
            step = _one_more_token(inputs) | caching | {cache_name: cache} | without_router_loss(model)
            subject.optionally("take a cached step", lambda: run("next_step", step))
    return seen


def _record(seen: Observation, name: str, output: Any, arguments: Arguments, task: Task) -> None:
    per_token, rows = task in (Task.QUESTION_ANSWERING, Task.PRETRAINING), padded_rows(arguments)
    for path, leaf in flatten(output, name):
        # A cache's layer that holds nothing yet has only its type to compare.
        if isinstance(leaf, str) and leaf.startswith(OPAQUE) and ".layers[" not in path:
            warnings.warn(f"only the type of {leaf} in the output was compared", ParityWarning, stacklevel=1)
        if isinstance(leaf, float):
            leaf = torch.tensor(leaf, dtype=torch.float64)
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
            padded = padded_positions(leaf, arguments, per_token)
            seen.values[path] = Measured(leaf, padded, padded_rows=rows, is_later=name in ("other_rows", "next_step"))
        else:
            seen.values[path] = leaf


def _one_more_token(inputs: Arguments) -> Arguments:
    """The arguments of the decoding step that follows `inputs`."""
    prefix = "decoder_" if "decoder_input_ids" in inputs else ""
    ids, mask = inputs[f"{prefix}input_ids"], inputs.get(f"{prefix}attention_mask")
    step = dict(inputs) if prefix else {}
    middle = ids.shape[1] // 3
    step[f"{prefix}input_ids"] = ids[:, middle : middle + 1].contiguous()
    if mask is not None:
        step[f"{prefix}attention_mask"] = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)
    return step
