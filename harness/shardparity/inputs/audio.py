"""Synthesized sound, and audio inputs for a model that has no feature extractor."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardparity.core.seeds import derive_seed
from shardparity.inputs.batch import Arguments, Request, ragged_mask

Waveform = NDArray[np.float32]
RATE = 16_000
FRAMES = 29
"""How many steps the encoder should see: room for a CTC label in the shortest row."""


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


def waveforms(request: Request) -> Arguments:
    length = (FRAMES + request.extra_length) * int(np.prod(request.setting("conv_stride", default=[64])))
    mask = ragged_mask(request.rows, length)
    clips = torch.from_numpy(np.stack(synthesize([length] * request.rows, RATE, request.seed)))
    return {"input_values": clips / clips.std() * mask, "attention_mask": mask}


def spectra(request: Request) -> Arguments:
    """Log spectra, in the layout that the config implies."""
    if bins := request.setting("num_mel_bins"):
        # Such an encoder takes one fixed length, which its stride of two halves.
        frames = 2 * request.setting("max_source_positions", default=FRAMES)
        return {"input_features": _log_spectra(request, bins, frames)}
    frames = 2 * (FRAMES + request.extra_length) + 1
    mask = ragged_mask(request.rows, frames)
    bins = request.setting("input_feat_per_channel", "feature_projection_input_dim", default=80)
    return {
        "input_features": _log_spectra(request, bins, frames).mT * mask[..., None],
        "attention_mask": mask,
    }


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
