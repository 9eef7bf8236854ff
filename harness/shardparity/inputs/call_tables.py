"""The calls that each check makes beside its usual ones: rows, tokens, and the variations in the order of applying.

A fault hides in whatever is never varied, and many need two things at once. So these few calls together have every
variation, and nearly every pair of them. The plain ones come first, so that a failure can be blamed on few kinds.

Attentions and `return_dict` never meet in `gradients`: a loss over a whole tuple would count each rank's own heads.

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
_GRADIENTS = (
    Row(16, 13, "packed shift_labels num_items_in_batch use_cache"),
    # Two tokens leave some experts without any, and not the same ones on each replica.
    Row(1, 2, "unused-experts", "unused-experts"),
    Row(3, 7, "two-forwards", "two-forwards"),
    Row(1, LONG, "even no-mask far-positions num_items_in_batch output_hidden_states return_dict"),
    Row(16, 64, "even right-padding defaults unlabelled shift_labels num_items_in_batch return_dict eval-mode"),
    Row(1, LONG, "even full-mask no-labels inputs_embeds use_cache"),
    Row(4, 3, "no-mask num_items_in_batch output_attentions eager"),
    Row(8, 1, "no-mask logits_to_keep use_cache eager"),
    Row(1, 1, "full-mask defaults shift_labels num_items_in_batch output_hidden_states return_dict eval-mode eager"),
    Row(1, 128, "full-mask no-labels far-positions output_hidden_states output_attentions use_cache eval-mode eager"),
    Row(64, 3, "right-padding no-labels far-positions output_hidden_states output_attentions use_cache eager"),
    Row(4, MEDIUM, "even left-padding shift_labels output_hidden_states eager"),
    Row(2, 5, "encoder_hidden_states inputs_embeds input-gradient frozen", "input-gradient"),
    Row(1, 128, "even left-padding inputs_embeds logits_to_keep output_hidden_states return_dict frozen", "frozen"),
    Row(1, LONG, "even right-padding far-positions logits_to_keep return_dict eval-mode frozen", "frozen"),
    Row(24, 2, "no-mask no-labels inputs_embeds output_hidden_states eval-mode frozen", "frozen"),
    Row(64, 1, "full-mask shift_labels num_items_in_batch frozen", "frozen"),
)
_GENERATE = (
    Row(1, 70, "no-mask generation-config"),
    Row(10, 4, "full-mask inputs_embeds"),
    Row(2, 9, "left-padding static-cache", "static-cache"),
    Row(3, 12, "left-padding search-settings", "search-settings"),
    Row(2, 1, "eager"),
)
TABLES = {"forward": _FORWARD, "gradients": _GRADIENTS, "generate": _GENERATE}
