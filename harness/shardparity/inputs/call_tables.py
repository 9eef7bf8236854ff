"""The calls that each check makes beside its usual ones: rows, tokens, and the variations in the order of applying.

A fault hides in whatever is never varied, and many need two things at once. So these few calls together have every
variation, and nearly every pair of them. The plain ones come first, so that a failure can be blamed on few kinds.

`even` makes a decoder's target as long as the source. `switches` flips every flag in the signature.
"""

from typing import NamedTuple

from shardparity.inputs.sizes import LONG, MEDIUM, VERY_LONG


class Row(NamedTuple):
    rows: int
    tokens: int
    variations: str
    purpose: str = ""
    """The variation without which the call is not made."""


_FORWARD = (
    Row(1, 7, "no-mask no-labels cache"),
    Row(4, 16, "full-mask far-positions"),
    Row(1, VERY_LONG, "even no-mask defaults num_items_in_batch"),
    Row(2, 32, "packed shift_labels grad-mode", "packed"),
    Row(2, 9, "4d-mask", "4d-mask"),
    Row(2, 13, "text-only", "text-only"),
    Row(2, 11, "right-padding no-mask is_causal encoder_hidden_states perm_mask head_mask switches"),
    # Alone, since a hook that reads `input_ids` by name sees nothing of this call.
    Row(2, 3, "positional", "positional"),
    Row(4, 16, "full-mask far-positions repeat no-labels cache", "repeat"),
    Row(64, 2, "no-mask defaults far-positions num_items_in_batch inputs_embeds return_dict grad-mode"),
    Row(64, 1, "full-mask no-labels far-positions encoder_outputs output_hidden_states cache"),
    Row(1, MEDIUM, "even right-padding far-positions encoder_outputs logits_to_keep output_hidden_states cache"),
    Row(8, 128, "left-padding bool-mask far-positions inputs_embeds encoder_outputs num_items_in_batch return_dict"),
    Row(2, 5, "load", "load"),
    Row(1, 2, "no-mask no-labels far-positions inputs_embeds eager"),
    Row(9, 13, "no-mask packed encoder_outputs output_hidden_states output_attentions eager"),
    Row(33, 8, "left-padding defaults num_items_in_batch eager"),
)
_GRADIENTS = (
    Row(16, 13, "packed shift_labels num_items_in_batch use_cache"),
    # Two tokens leave some experts without any, and not the same ones on each replica.
    Row(1, 2, "unused-experts", "unused-experts"),
    Row(1, LONG, "even no-mask defaults shift_labels num_items_in_batch output_hidden_states return_dict use_cache"),
    Row(64, 2, "even full-mask far-positions output_hidden_states eval-mode"),
    Row(64, 1, "full-mask no-labels far-positions logits_to_keep return_dict use_cache"),
    Row(4, 65, "even right-padding defaults unlabelled shift_labels num_items_in_batch return_dict eval-mode"),
    Row(1, 4, "left-padding no-labels far-positions return_dict use_cache eval-mode"),
    Row(1, MEDIUM, "full-mask no-labels far-positions logits_to_keep eval-mode"),
    Row(1, 13, "no-mask num_items_in_batch return_dict use_cache eval-mode eager"),
    Row(
        1,
        1,
        "no-mask defaults far-positions shift_labels num_items_in_batch output_hidden_states output_attentions eager",
    ),
    Row(64, 2, "right-padding no-labels logits_to_keep output_hidden_states output_attentions use_cache eager"),
    Row(1, 128, "even right-padding far-positions shift_labels output_hidden_states return_dict eager"),
    Row(1, 128, "right-padding far-positions encoder_hidden_states inputs_embeds frozen", "frozen"),
    Row(
        64,
        3,
        "full-mask shift_labels num_items_in_batch inputs_embeds output_hidden_states return_dict eval-mode frozen",
        "frozen",
    ),
)
_GENERATE = (
    Row(1, 70, "no-mask generation-config"),
    Row(10, 4, "full-mask inputs_embeds"),
    Row(2, 9, "left-padding static-cache", "static-cache"),
    Row(2, 1, "eager"),
)
TABLES = {"forward": _FORWARD, "gradients": _GRADIENTS, "generate": _GENERATE}
