"""Synthesized sound, and audio inputs for a model that has no feature extractor."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardparity.inputs.batch import Arguments, Form, Request, ragged_mask
from shardparity.inputs.placeholders import COUNT
from shardparity.system.seeds import derive_seed

Waveform = NDArray[np.float32]
RATE = 16_000
FRAMES = 29
"""How many steps the encoder should see: room for a CTC label in the shortest row."""
_CODEC_FRAMES = 6
_BINS = (
    "input_feat_per_channel",
    "feature_projection_input_dim",
    "num_mel_bins",
    "input_feat_size",
    "input_dim",
    "input_size",
    "feature_size",
    "audio_embed_dim",
)
_MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask", "audio_attention_mask", "audio_mel_mask")


def synthesize(lengths: list[int], rate: int, seed: int) -> list[Waveform]:
    """Voice-like clips: a gliding pitch with harmonics, in syllables, over a little noise."""
    chance = np.random.default_rng(derive_seed(seed, "audio"))
    clips = []
    for length in lengths:
        time = np.arange(length) / rate
        pitch = chance.uniform(100, 240) * (1 + 0.2 * np.sin(2 * np.pi * chance.uniform(1, 3) * time))
        phase = 2 * np.pi * np.cumsum(pitch) / rate
        voice = sum(chance.uniform(0.2, 1) / harmonic * np.sin(harmonic * phase) for harmonic in range(1, 13))
        syllables = 0.6 + 0.4 * np.sin(2 * np.pi * chance.uniform(3, 6) * time)
        clips.append((0.25 * voice * syllables + 0.02 * chance.standard_normal(length)).astype(np.float32))
    return clips


def forms(request: Request) -> list[Form]:
    if request.takes("input_values"):
        return [waveforms, _channels, partial(_channels, squeezed=True), partial(_spectra, name="input_values")]
    if request.takes("audio_input_ids"):
        return [_quantized_spectra]
    if request.takes("audio_prompt_latents"):
        return [_voice_prompt]
    if request.takes("audio_embed_sizes"):
        return [_counted_spectra]
    if not (name := next(filter(request.takes, ("input_features", "audio_mel")), None)):
        return []
    spectra = [
        partial(_spectra, name=name, frames=frames, by_bin=by_bin)
        for frames in (None, 64, 100)
        for by_bin in (False, True)
    ]
    usual: list[Form] = [_fixed_spectra, *spectra] if request.setting("num_mel_bins", of="audio") else [*spectra]
    as_wide_as_the_model = partial(_spectra, name=name, bins=request.setting("hidden_size", of="audio"))
    return [*usual, partial(_with_boolean_masks, name=name), partial(_unmasked, name=name), as_wide_as_the_model]


def waveforms(request: Request) -> Arguments:
    strides = request.setting("conv_stride", default=[64], of="audio")
    length = _frames(request) * int(np.prod(strides))
    mask = ragged_mask(request.rows, length)
    return {"input_values": _sound(request, length) * mask} | _masks(request, mask)


def _channels(request: Request, squeezed: bool = False) -> Arguments:
    """As a codec takes them: a channel axis, and a whole number of its frames."""
    ratios = request.setting("upsampling_ratios", "downsampling_ratios", "patch_sizes", default=[320], of="audio")
    length, channels = int(np.prod(ratios)) * _CODEC_FRAMES, request.setting("audio_channels", default=1, of="audio")
    values = torch.stack([_sound(request, length).roll(channel, 1) for channel in range(channels)], 1)
    ends = torch.full((request.rows, 1), length)
    masks = _masks(request, torch.ones(request.rows, length, dtype=torch.long))
    return {"input_values": values[:, 0] if squeezed else values, "input_values_cutoffs": ends} | masks


def _fixed_spectra(request: Request) -> Arguments:
    """Such an encoder takes one length, which its stride of two halves."""
    frames = 2 * request.setting("max_source_positions", default=FRAMES, of="audio")
    spectra = _log_spectra(request, request.setting("num_mel_bins", of="audio"), frames)
    masks = _masks(request, torch.ones(request.rows, frames, dtype=torch.long))
    return {"input_features": spectra} | {name: mask for name, mask in masks.items() if name != "attention_mask"}


def _spectra(
    request: Request, name: str, frames: int | None = None, by_bin: bool = False, bins: int | None = None
) -> Arguments:
    frames = frames or request.setting("max_length" if name == "input_values" else "", of="audio")
    frames = frames or 2 * _frames(request) + 1
    mask = ragged_mask(request.rows, frames)
    masks = _masks(request, mask) if name != "input_values" else {}
    spectra = _log_spectra(request, bins or request.setting(*_BINS, default=80, of="audio"), frames) * mask[:, None]
    return {name: spectra if by_bin else spectra.mT.contiguous()} | masks


def _with_boolean_masks(request: Request, name: str) -> Arguments:
    """For a model that indexes its features with the mask."""
    return {key: value if key == name else value.bool() for key, value in _spectra(request, name).items()}


def _unmasked(request: Request, name: str) -> Arguments:
    """For a model whose mask is over the tower's features, of which all are real."""
    return {name: _spectra(request, name)[name]}


def _quantized_spectra(request: Request) -> Arguments:
    """Each bin's loudness as one of a few levels."""
    levels = request.setting("mel_vocab_size", "codebook_size", default=2, of="audio")
    bins = request.setting("n_mel_bins", "num_codebooks", default=1, of="audio")
    codes = (_log_spectra(request, bins, _CODEC_FRAMES).mT.sigmoid() * levels).long().clamp(max=levels - 1)
    mask = torch.ones(codes.shape[:2], dtype=torch.bool)
    return {"audio_input_ids": codes.contiguous(), "audio_input_ids_mask": mask, COUNT: _CODEC_FRAMES}


def _voice_prompt(request: Request) -> Arguments:
    """Spectra stand in for a codec's latents."""
    width = request.setting("audio_prompt_dim", "latent_dim", default=1, of="audio")
    return {"audio_prompt_latents": _log_spectra(request, width, _CODEC_FRAMES).mT.contiguous(), COUNT: _CODEC_FRAMES}


def _counted_spectra(request: Request) -> Arguments:
    """With how many features each row comes to."""
    frames = _CODEC_FRAMES * request.setting("time_reduction", default=1, of="audio")
    counts = {"audio_embed_sizes": torch.full([request.rows], _CODEC_FRAMES), COUNT: _CODEC_FRAMES}
    return _spectra(request, "audio_input_features", frames) | counts


def _frames(request: Request) -> int:
    """Beside text, every batch's sound must take up as many placeholders."""
    return FRAMES + (0 if request.takes("input_ids") else request.extra_length)


def _masks(request: Request, mask: torch.Tensor) -> Arguments:
    """Beside text, the plain mask is the text's, and every row's sound takes up as many tokens."""
    if request.takes("input_ids"):
        return dict.fromkeys(_MASKS, mask.fill_(1))
    return dict.fromkeys(("attention_mask", *_MASKS), mask)


def _sound(request: Request, length: int) -> torch.Tensor:
    clips = torch.from_numpy(np.stack(synthesize([length] * request.rows, RATE, request.seed)))
    return clips / clips.std()


def encoder_frames(request: Request, inputs: Arguments) -> torch.Tensor:
    """How many real steps the encoder makes of each row of a waveform."""
    samples = inputs.get("attention_mask", torch.ones_like(inputs["input_values"], dtype=torch.long)).sum(1)
    model: Any = request.model
    return torch.as_tensor(model._get_feat_extract_output_lengths(samples))


def masked_frames(request: Request, inputs: Arguments) -> Arguments:
    """The steps that speech pretraining hides, and the distractors for each, as indices into the whole batch."""
    lengths = encoder_frames(request, inputs)
    rows, frames = len(lengths), int(lengths.max())
    steps = torch.arange(frames)
    hidden = (steps < lengths[:, None]) & ((steps + torch.arange(rows)[:, None]) % 3 == 0)
    shifts = request.integers("negatives", 0, 2**30, rows, frames, request.setting("num_negatives"))
    others = (steps[:, None] + 1 + shifts % (lengths - 1)[:, None, None]) % lengths[:, None, None]
    negatives = others + frames * torch.arange(rows)[:, None, None]
    return {"mask_time_indices": hidden, "sampled_negative_indices": negatives}


def _log_spectra(request: Request, bins: int, frames: int) -> torch.Tensor:
    window = 2 * bins
    clips = torch.from_numpy(np.stack(synthesize([window * frames] * request.rows, RATE, request.seed)))
    power = torch.fft.rfft(clips.view(request.rows, frames, window))[..., :bins].abs().add(1e-3).log()
    return torch.Tensor.contiguous(((power - power.mean()) / power.std()).mT)
