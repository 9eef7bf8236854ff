"""The tensors of a drawn call."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers import DynamicCache, EncoderDecoderCache

from shardparity.selftest.mutants.calls import Call
from shardparity.selftest.mutants.facts import unit_of
from shardparity.selftest.mutants.usage import Usage

_IGNORED = -100
_SPECIAL_TOKENS = 8


@dataclass
class Arguments:
    own: dict[str, Any]
    before: dict[str, Any] | None
    """Of the call that comes first, if one does. It fills the cache that the two share."""
    real: torch.Tensor | None
    """Which of the logits' positions are no padding."""


def make_arguments(model: Any, usage: Usage, call: Call) -> Arguments:
    """Equal for equal calls. `model` has no fault, and makes the embeddings and encoder outputs."""
    facts = call.facts
    with torch.no_grad():
        torch.manual_seed(call.seed)
        make = {"image": _image, "audio": _audio, "seq2seq": _seq2seq}.get(usage.kind, _text)
        made, real, prompt = make(model, usage, call)
    made |= {
        "num_items_in_batch": 2 * (made["labels"] != _IGNORED).sum() + 1,
        "use_cache": bool(call.past or call.seed % 2),
        "logits_to_keep": 1,
        "return_dict": True,
    } | dict.fromkeys(("output_hidden_states", "output_attentions", "interpolate_pos_encoding"), True)
    if name := usage.cache_name:
        made[name] = EncoderDecoderCache(DynamicCache(), DynamicCache()) if facts.target_length else DynamicCache()
    own, before = {name: made[name] for name in sorted(facts.given)}, None
    if name and call.past:
        before = prompt | {name: made[name], "use_cache": True}
    elif facts.call == "later":
        names = {usage.main_input, "decoder_input_ids"} & made.keys()
        rows = facts.rows if facts.shape == "same" else 1 + (facts.rows == 1)
        before = {name: made[name][torch.arange(rows) % facts.rows] for name in names}
        before |= {"interpolate_pos_encoding": True} if usage.kind == "image" else {}
    return Arguments(own, before, real)


Made = tuple[dict[str, Any], torch.Tensor | None, dict[str, Any]]
"""Every argument that the model could be given, the real positions, and the arguments that fill the cache."""


def _text(model: Any, usage: Usage, call: Call) -> Made:
    facts, past = call.facts, call.past
    ids, mask = _tokens(model, facts.rows, call.tokens), _mask(facts.mask, facts.rows, call.tokens)
    new, real = ids[:, past:].contiguous(), mask[:, past:].bool()
    # A decoder predicts a row's first token from the padding before it.
    is_judged = real & (F.pad(real, (1, -1)) if usage.kind == "decoder" else torch.rand(real.shape) < 0.5)
    labels, length = new.masked_fill(~is_judged, _IGNORED), new.shape[1]
    positions = torch.arange(length).repeat(facts.rows, 1) + (facts.position or 0) + 1 - length
    if facts.mask == "left":
        padding = (1 - mask).sum(1, keepdim=True)
        positions = (positions - padding + padding.min()).clamp(min=0)
    made = {
        "input_ids": new,
        "inputs_embeds": model.get_input_embeddings()(new),
        "attention_mask": mask,
        "position_ids": positions,
        "token_type_ids": (torch.arange(length) >= length // 2).long().repeat(facts.rows, 1),
        "labels": labels,
        "shift_labels": F.pad(labels, (-1, 1), value=_IGNORED),
    }
    return made, real, {"input_ids": ids[:, :past], "attention_mask": mask[:, :past]}


def _seq2seq(model: Any, _: Usage, call: Call) -> Made:
    facts, past = call.facts, call.past
    length, total = facts.length or 1, past + (facts.target_length or 1)
    ids, target = _tokens(model, facts.rows, length), _tokens(model, facts.rows, total)
    source = {"input_ids": ids, "attention_mask": _mask(facts.mask, facts.rows, length)}
    is_padded = "decoder_attention_mask" in facts.given and total > 1
    target_mask = _mask("right" if is_padded else "ones", facts.rows, total)
    new, real = target[:, past:].contiguous(), target_mask[:, past:].bool()
    made = source | {
        "inputs_embeds": model.get_input_embeddings()(ids),
        "encoder_outputs": model.get_encoder()(**source) if "encoder_outputs" in facts.given else None,
        "decoder_input_ids": new,
        "decoder_inputs_embeds": model.get_input_embeddings()(new),
        "decoder_attention_mask": target_mask,
        "labels": _tokens(model, *new.shape).masked_fill(~real, _IGNORED),
    }
    return made, real, source | {"decoder_input_ids": target[:, :past]}


def _image(model: Any, _: Usage, call: Call) -> Made:
    facts, config = call.facts, model.config
    side = (facts.length or 1) * unit_of(config)
    made = {
        "pixel_values": torch.randn(facts.rows, config.num_channels, side, side),
        "attention_mask": _mask(facts.mask, facts.rows, call.tokens + 1),
        "labels": torch.randint(config.num_labels, (facts.rows,)),
    }
    return made, None, {}


def _audio(model: Any, _: Usage, call: Call) -> Made:
    facts, unit = call.facts, unit_of(model.config)
    samples = call.tokens * unit + call.seed % unit
    mask = _mask(facts.mask, facts.rows, samples)
    frames = model._get_feat_extract_output_lengths(mask.sum(1))[:, None]
    labels = _tokens(model, facts.rows, max(1, call.tokens // 4))
    made = {
        "input_values": torch.randn(facts.rows, samples) * mask,
        "attention_mask": mask,
        "labels": labels.masked_fill(torch.arange(labels.shape[1]) >= (frames // 4).clamp(min=1), _IGNORED),
    }
    return made, torch.arange(int(model._get_feat_extract_output_lengths(samples))) < frames, {}


def _tokens(model: Any, rows: int, length: int) -> torch.Tensor:
    return torch.randint(_SPECIAL_TOKENS, model.config.vocab_size, (rows, length))


def _mask(kind: str, rows: int, length: int) -> torch.Tensor:
    kept = torch.full((rows, 1), length)
    if kind in ("left", "right"):
        # One of several rows is the longest. A single one is padded to a fixed size.
        padded = torch.arange(rows) != (int(torch.randint(rows, ())) if rows > 1 else -1)
        kept[padded] = torch.randint(length // 2, length, (int(padded.sum()), 1))
    mask = (torch.arange(length) < kept).long()
    return mask.flip(1) if kind == "left" else mask
