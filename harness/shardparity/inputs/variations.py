"""The ways in which one call can differ from another, for one model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from shardparity import compat
from shardparity.core.spec import ModelSpec, Task
from shardparity.inputs import derived, reshaping, text
from shardparity.inputs.batch import IGNORED, Arguments, Batch, Request, ragged_mask

# Each is a little over a size at which code is known to change its way, and a multiple of 128.
LONG, VERY_LONG = 1152, 2176
FARTHEST_POSITION = 8200
_POSITION_LIMITS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_target_positions")
# The checks give these themselves.
_NOT_VARIED = {"use_cache", "return_dict", "output_hidden_states", "output_attentions", *compat.CACHE_NAMES}


@dataclass(frozen=True)
class Variation:
    kind: str
    """By which it can be skipped."""
    words: str
    """Empty for the sizes that it comes to."""
    apply: Callable[[Batch], Batch | None] = lambda batch: batch
    """None where the model has no such thing."""


@dataclass(frozen=True)
class Limits:
    """What a call may cost. Real weights cost a thousand times more a token than tiny ones."""

    rows: int
    tokens: int
    scale: float
    """Of a sound or a picture, against the batch's own."""


class Variations:
    def __init__(self, model: nn.Module, spec: ModelSpec, batch: Batch, replicas: int = 1) -> None:
        """Rows are counted for each of `replicas`."""
        self._model, self._spec, self._batch, self._replicas = model, spec, batch, replicas
        self._parameters = inspect.signature(model.forward).parameters
        has_config = isinstance(getattr(model, "config", None), PretrainedConfig)
        self._request = Request(model, spec.task, recipes=spec.recipes) if has_config else None

    def rows(self, count: int, are_dealt: bool = True) -> Variation:
        """Rows that are not dealt go to every replica."""
        count = min(count, self._limits.rows)
        kind = "one-row" if count == 1 else "few-rows" if count < 10 else "many-rows"
        words = "one row" if count == 1 else f"{count} rows"
        return Variation(kind, words, lambda batch: batch.rows_at(range(count * (self._replicas if are_dealt else 1))))

    def length(self, count: int) -> Variation:
        """Of a text. Sound and pictures grow and shrink in proportion."""
        kind = "one-token" if count == 1 else "short" if count < 100 else "long"
        source = min(count, self._limits.tokens, self._position_limit or count)
        target = source if count == 1 or "input_ids" not in self._batch.inputs else source // 2 + 2
        factor = min(max(count / reshaping.USUAL_LENGTH, 0.6), self._limits.scale)

        def apply(batch: Batch) -> Batch | None:
            resized = reshaping.with_length(batch, self._tokens, source, target)
            if pictures := reshaping.with_picture_size(resized, min(factor, 16)):
                return self._with(pictures, interpolate_pos_encoding=True) or pictures
            resized = reshaping.with_duration(resized, factor) or resized
            return resized if reshaping.lengths_of(resized.inputs) else None

        return Variation(kind, "", apply)

    def longest(self, trains: bool) -> Variation:
        """Attention that is not fused takes time and memory with the square of the length."""
        is_fused = compat.attention_implementation(self._model) == "sdpa"
        length = (LONG if is_fused else LONG // 3) if trains else VERY_LONG if is_fused else LONG
        # Each choice is a row of its own.
        return self.length(length // 3 if self._spec.task is Task.MULTIPLE_CHOICE else length)

    def padded(self, side: str) -> Variation:
        apply = partial(reshaping.padded, tokens=self._tokens, side=side)
        return Variation(f"{side}-padding", f"padded on the {side}", apply)

    def unpadded(self, batch: Batch) -> Batch:
        return reshaping.with_length(batch, self._tokens)

    @property
    def full_mask(self) -> Variation:
        return Variation("full-mask", "a mask of all ones", lambda batch: batch if self._masks(batch) else None)

    @property
    def no_mask(self) -> Variation:
        return Variation("no-mask", "no mask", lambda batch: _without(batch, self._masks(batch)))

    @property
    def bool_mask(self) -> Variation:
        def apply(batch: Batch) -> Batch | None:
            return self._with(batch, **{name: batch.inputs[name].bool() for name in self._masks(batch)})

        return Variation("bool-mask", "a mask of booleans", apply)

    @property
    def square_mask(self) -> Variation:
        def apply(batch: Batch) -> Batch | None:
            ids = batch.inputs.get("input_ids")
            is_alone = ids is not None and ids.ndim == 2 and "decoder_input_ids" not in batch.inputs
            if ids is None or not is_alone or compat.attention_implementation(self._model) != "sdpa":
                return None
            return self._with(batch, attention_mask=derived.square_mask(ids))

        return Variation("4d-mask", "a 4D mask", apply)

    @property
    def packed(self) -> Variation:
        def apply(batch: Batch) -> Batch | None:
            if self._spec.task is not Task.CAUSAL_LM or not self._takes("position_ids"):
                return None
            inputs = derived.packed(batch.inputs)
            return Batch(inputs, {"labels": inputs.pop("labels")})

        return Variation("packed", "packed texts", apply)

    @property
    def defaults(self) -> Variation:
        """Only the masks and the inputs themselves stay. The model makes up the rest, such as the decoder's ids."""

        def apply(batch: Batch) -> Batch | None:
            kept = {"input_ids", *self._masks(batch), *([] if batch.labels else ["decoder_input_ids"])}
            names = [name for name, value in batch.inputs.items() if name not in kept and _is_index(value)]
            return _without(batch, [name for name in names if self._is_optional(name)])

        return Variation("defaults", "optional arguments left out", apply)

    @property
    def text_only(self) -> Variation:
        def apply(batch: Batch) -> Batch | None:
            if "input_ids" not in batch.inputs or not any(map(_is_float, batch.inputs.values())):
                return None
            others = [name for name in batch.inputs if not name.endswith(("input_ids", "attention_mask"))]
            return _without(batch, others) if all(map(self._is_optional, others)) else None

        return Variation("text-only", "text alone", apply)

    @property
    def far_positions(self) -> Variation:
        def apply(batch: Batch) -> Batch | None:
            limit, positions = self._position_limit or FARTHEST_POSITION, {}
            for prefix in ("", "decoder_"):
                if (ids := batch.inputs.get(f"{prefix}input_ids")) is not None and ids.shape[-1] <= limit:
                    positions[f"{prefix}position_ids"] = derived.far_positions(ids, limit)
            return self._with(batch, **positions)

        return Variation("far-positions", f"positions up to {self._position_limit or FARTHEST_POSITION}", apply)

    @property
    def unlabelled(self) -> Variation:
        """Under replicas, that is all of the first one's rows."""

        def apply(batch: Batch) -> Batch | None:
            labels = batch.labels.get("labels")
            if labels is None or labels.ndim != 2 or labels.is_floating_point() or not (labels == IGNORED).any():
                return None
            labels = labels.clone()
            labels[:: self._replicas if self._replicas > 1 else 3] = IGNORED
            return replace(batch, labels=batch.labels | {"labels": labels})

        return Variation("unlabelled", f"{'a replica' if self._replicas > 1 else 'rows'} with no labels", apply)

    @property
    def embeds(self) -> Variation:
        def apply(batch: Batch) -> Batch | None:
            names = [f"{prefix}input_ids" for prefix in ("", "decoder_") if self._takes(f"{prefix}inputs_embeds")]
            tables = {name: self._table(name) for name in names if name in batch.inputs}
            with torch.no_grad():
                embeds = {
                    name.replace("input_ids", "inputs_embeds"): table.weight[batch.inputs[name] % len(table.weight)]
                    for name, table in tables.items()
                    if table is not None
                }
            without = _without(batch, [name for name, table in tables.items() if table is not None])
            return without and replace(without, inputs=embeds | without.inputs)

        return Variation("inputs_embeds", "inputs_embeds", apply)

    @property
    def encoded(self) -> Variation:
        """As `generate` calls an encoder-decoder model."""

        def apply(batch: Batch) -> Batch | None:
            if not self._takes("encoder_outputs") or "decoder_input_ids" not in batch.inputs:
                return None
            kept = {name: value for name, value in batch.inputs.items() if name.startswith("decoder_")}
            states, mask = self._states(batch)
            masks = {"attention_mask": mask} if "input_ids" in batch.inputs else {}
            return Batch(kept | masks | {"encoder_outputs": (states,)}, batch.labels)

        return Variation("encoder_outputs", "encoder_outputs", apply)

    def argument(self, name: str) -> Variation:
        """One that the usual call leaves out."""
        if (make := self._makers.get(name)) is None:
            default = self._parameters[name].default
            value = not default if isinstance(default, bool | None) else default / 2
            return Variation(name, f"{name}={value}", lambda batch: self._with(batch, **{name: value}))
        return Variation(name, name, make)

    @cached_property
    def switches(self) -> list[str]:
        """The optional arguments that nothing is known of, but for which any flag or number will do."""

        def is_a_switch(parameter: inspect.Parameter) -> bool:
            is_a_flag = parameter.default is None and "bool" in str(parameter.annotation).split("|")[0].lower()
            is_a_flag = is_a_flag and "tensor" not in str(parameter.annotation).lower()
            return is_a_flag or type(parameter.default) is bool or (type(parameter.default) is float)

        return [name for name in self._unused if name not in self._makers and is_a_switch(self._parameters[name])]

    def never_given(self, batches: list[Batch]) -> list[str]:
        """The optional arguments that are in none of these."""
        return [name for name in self._unused if not any(name in batch.labelled for batch in batches)]

    @cached_property
    def _unused(self) -> list[str]:
        omitted = self._request.recipe.omit if self._request else ()
        known = {*_NOT_VARIED, *omitted, *self._batch.labelled}
        return [name for name in self._parameters if self._is_optional(name) and name not in known]

    @cached_property
    def _makers(self) -> dict[str, Callable[[Batch], Batch | None]]:
        return {
            "return_dict": lambda batch: self._with_keywords(batch, return_dict=False),
            "logits_to_keep": lambda batch: self._with(replace(batch, labels={}), logits_to_keep=2),
            "is_causal": lambda batch: self._for_a_decoder(batch, is_causal=False),
            "shift_labels": self._shifted_labels,
            "num_items_in_batch": self._with_a_count,
            "encoder_hidden_states": self._with_a_context,
            "perm_mask": self._with_a_permutation,
            "head_mask": self._with_a_head_mask,
        }

    def _shifted_labels(self, batch: Batch) -> Batch | None:
        labels = batch.labels.get("labels")
        # Not what the model would make of the labels itself, or dropping it would change nothing.
        return None if labels is None else self._for_a_decoder(batch, shift_labels=labels.roll(-2, -1))

    def _with_a_count(self, batch: Batch) -> Batch | None:
        if (labels := batch.labels.get("labels")) is None or labels.ndim != 2 or labels.is_floating_point():
            return None
        return self._with_keywords(batch, num_items_in_batch=(labels != IGNORED).sum() * 2 + 3)

    def _with_a_context(self, batch: Batch) -> Batch | None:
        if not any("cross" in name or "encoder_attn" in name for name, _ in self._model.named_parameters()):
            return None
        states, mask = self._states(batch)
        return self._with(batch, encoder_hidden_states=states, encoder_attention_mask=mask)

    def _with_a_permutation(self, batch: Batch) -> Batch | None:
        ids = batch.inputs.get("input_ids")
        return (
            None
            if ids is None or ids.ndim != 2
            else self._with(batch, perm_mask=(~derived.square_mask(ids))[:, 0].float())
        )

    def _with_a_head_mask(self, batch: Batch) -> Batch | None:
        heads = self._setting("num_attention_heads")
        return self._with(batch, head_mask=torch.linspace(0, 1, heads)) if heads else None

    def _states(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        shape = (batch.rows, 9, self._setting("d_model", "hidden_size") or 1)
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)), ragged_mask(*shape[:2])

    def _table(self, ids_name: str) -> nn.Embedding | None:
        try:
            model: Any = self._model
            table = (model.get_decoder() if ids_name.startswith("decoder_") else model).get_input_embeddings()
        except (AttributeError, NotImplementedError):
            table = self._table("input_ids") if ids_name.startswith("decoder_") else None
        return table if getattr(getattr(table, "weight", None), "ndim", 0) == 2 else None

    def _with(self, batch: Batch, **arguments: Any) -> Batch | None:
        taken = {name: value for name, value in arguments.items() if self._takes(name)}
        return replace(batch, inputs=batch.inputs | taken) if taken else None

    def _with_keywords(self, batch: Batch, **arguments: Any) -> Batch | None:
        """transformers takes these among the further keywords of `forward`."""
        if self._request and any(each.kind is each.VAR_KEYWORD for each in self._parameters.values()):
            return replace(batch, inputs=batch.inputs | arguments)
        return self._with(batch, **arguments)

    def _for_a_decoder(self, batch: Batch, **arguments: Any) -> Batch | None:
        is_alone = self._spec.task.decodes and "decoder_input_ids" not in self._batch.inputs
        return self._with_keywords(batch, **arguments) if is_alone else None

    def _takes(self, name: str) -> bool:
        return name in self._parameters and not (self._request and name in self._request.recipe.omit)

    def _is_optional(self, name: str) -> bool:
        return name in self._parameters and self._parameters[name].default is not inspect.Parameter.empty

    def _masks(self, batch: Batch) -> list[str]:
        names = ("attention_mask", "decoder_attention_mask", "pixel_mask", "mask")
        return [name for name in names if name in batch.inputs and self._is_optional(name)]

    def _setting(self, *names: str) -> Any:
        return self._request.setting(*names) if self._request else None

    @cached_property
    def _tokens(self) -> reshaping.Tokens:
        if (request := self._request) is None:
            return reshaping.Tokens()
        marks = (text.token_id(request, name) for name in text.MARKS_OF_OTHER_MODALITIES)
        has_others = any(map(_is_float, self._batch.inputs.values()))
        return reshaping.Tokens(
            text.pad_id(request), frozenset(each for each in marks if has_others and each is not None)
        )

    @cached_property
    def _position_limit(self) -> int | None:
        """None where positions are computed, and not looked up."""
        tables = [module for module in self._model.modules() if isinstance(module, nn.Embedding)]
        if self._request is None:
            own = self._batch.inputs.get("input_ids", torch.empty(0)).shape[-1]
            return min((len(each.weight) for each in tables[1:] if len(each.weight) >= own), default=None)
        limit = self._setting(*_POSITION_LIMITS)
        if type(limit) is not int or limit < 2 or self._setting("rope_parameters", "rope_theta"):
            return None
        # Some count their positions from the padding's id.
        firsts = (each.padding_idx + 1 for each in tables if len(each.weight) == limit and each.padding_idx is not None)
        return limit - next(firsts, 0)

    @cached_property
    def _limits(self) -> Limits:
        floats = sum(each.numel() for each in self._batch.inputs.values() if _is_float(each)) // max(
            1, self._batch.rows
        )
        if sum(weight.numel() for weight in self._model.parameters()) > 10**7:
            return Limits(rows=2 if floats else 10, tokens=64, scale=0.3)
        return Limits(
            rows=max(2, min(64, 2**18 // max(1, floats))), tokens=VERY_LONG, scale=40 if floats < 2**15 else 1.5
        )


def _without(batch: Batch, names: list[str]) -> Batch | None:
    inputs: Arguments = {name: value for name, value in batch.inputs.items() if name not in names}
    return replace(batch, inputs=inputs, flat=batch.flat.difference(names)) if names and inputs else None


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point()


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
