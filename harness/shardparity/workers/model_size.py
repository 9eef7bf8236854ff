"""The sizes of a model that decide how much memory its checks take, from a skeleton with no weights."""

import math
from dataclasses import dataclass
from typing import Any

from shardparity.inputs.signature import POSITION_LIMITS
from shardparity.inputs.sizes import has_fused_attention, within_attention

_USUAL_POSITIONS, _USUAL_FRAMES, _USUAL_LAYERS, _USUAL_WIDTH = 200, 80, 12, 768
# What a backward pass keeps for one unit of a convolution, against one of a transformer layer.
_OF_A_CONVOLUTION = 0.38


@dataclass(frozen=True)
class Size:
    parameters: int
    largest: int
    tied: int
    """The parameters that two ends of the model share, and so two stages hold."""
    vocabulary: int
    """Of its head."""
    position_limit: int | None
    is_fused: bool
    has_an_encoder: bool
    depth: float
    """Layers times width: the units that one position passes through."""
    convolved: int
    """The units that make one frame of raw sound."""
    activations: float
    """The units of one usual picture or sound. Those of usual texts are too few to count."""

    @classmethod
    def of(cls, model: Any) -> "Size":
        counts, config = [each.numel() for each in model.parameters()], model.config
        named = sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False))
        text, takes_text = config.get_text_config(), model.main_input_name == "input_ids"
        limit = next(filter(None, (_number(text, name, 0) for name in POSITION_LIMITS)), None)
        decoder = _number(config, "decoder_layers", _number(config, "num_decoder_layers", 0))
        has_an_encoder = getattr(config, "is_encoder_decoder", False)
        return cls(
            parameters=sum(counts),
            largest=max(counts),
            tied=min(named - sum(counts), max(counts)),
            vocabulary=getattr(model.get_output_embeddings(), "out_features", 0),
            position_limit=None if getattr(text, "rope_parameters", None) else limit,
            # A skeleton has eager attention, and a loaded model sdpa if it can.
            is_fused=has_fused_attention(model, "sdpa" if getattr(model, "_supports_sdpa", False) else None),
            has_an_encoder=has_an_encoder,
            depth=_depth(config if has_an_encoder else text, decoder * has_an_encoder),
            convolved=_convolved(config),
            # A decoder keeps little but keys and values for each of the encoder's positions.
            activations=_activations(config, takes_text, decoder * has_an_encoder / 2),
        )

    def tokens(self, wanted: int) -> int:
        """Of the output of a call of that length."""
        count = min(within_attention(wanted, self.is_fused), self.position_limit or wanted)
        return count // 2 if self.has_an_encoder and not self.is_fused else count


def _activations(config: Any, takes_text: bool, further_layers: float) -> float:
    towers = [own for name in ("vision_config", "audio_config") if (own := getattr(config, name, None))]
    if not towers:
        return 0 if takes_text else _positions(config) * _depth(config, further_layers)
    return sum(_positions(own) * (_depth(own) + _depth(config.get_text_config())) for own in towers)


def _positions(config: Any) -> int:
    patches = (_number(config, "image_size", 0) // _number(config, "patch_size", 16)) ** 2
    usual = _USUAL_FRAMES if _convolved(config) else _USUAL_POSITIONS
    return _number(config, "max_source_positions", patches or usual)


def _depth(config: Any, further_layers: float = 0) -> float:
    layers = _number(config, "num_hidden_layers", _USUAL_LAYERS) + further_layers
    return layers * _number(config, "hidden_size", _USUAL_WIDTH) + _OF_A_CONVOLUTION * _convolved(config)


def _convolved(config: Any) -> int:
    widths, strides = getattr(config, "conv_dim", None), getattr(config, "conv_stride", None)
    if not (isinstance(widths, list | tuple) and isinstance(strides, list | tuple)):
        return 0
    return sum(width * math.prod(strides[at + 1 :]) for at, width in enumerate(widths))


def _number(config: Any, name: str, otherwise: int) -> int:
    value = getattr(config, name, None)
    return value if type(value) is int and value > 0 else otherwise
