"""The texts, images and audio that a real checkpoint's own processor turns into inputs."""

import io
import math
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from shardparity.config.samples import Samples, SampleSource
from shardparity.inputs import audio, image
from shardparity.inputs.dataset import TABLE_SUFFIXES, read_column
from shardparity.inputs.download import fetch, shown
from shardparity.system.errors import UsageError
from shardparity.system.files import decode_text, fixture_path, read_bytes, require_no_pointer

MAX_FILE_BYTES = 256 * 2**20
MAX_AUDIO_SECONDS = 10
_CLIP_SECONDS = (1.5, 1.0, 1.25, 0.7, 0.9)


def texts(samples: Samples, count: int) -> list[str]:
    """One text for each line of a file, or each row of a dataset."""
    lines: list[str] = []
    for name, item in _items(samples.text or (SampleSource(file=str(fixture_path("samples/texts.txt"))),), "text"):
        if not isinstance(item, bytes | str):
            raise UsageError(f"{name} holds a {type(item).__name__} where text is wanted; set column")
        found = decode_text(item, name).split("\n") if isinstance(item, bytes) else [item]
        require_no_pointer(found[0], name)
        # Files that were joined each bring their byte-order mark.
        lines += filter(None, (line.removeprefix("\ufeff").strip() for line in found))
    return _exactly(count, lines, "text")


def images(samples: Samples, count: int, seed: int) -> list[Image.Image]:
    if not samples.image:
        return image.draw_images(count, seed)
    return _exactly(count, [_decode_image(*item) for item in islice(_items(samples.image, "image"), count)], "image")


def clips(samples: Samples, count: int, rate: int, seed: int) -> list[audio.Waveform]:
    if not samples.audio:
        return audio.synthesize([int(rate * length) for length in islice(cycle(_CLIP_SECONDS), count)], rate, seed)
    items = islice(_items(samples.audio, "audio"), count)
    return _exactly(count, [_decode_audio(*item, rate) for item in items], "audio")


def _exactly(count: int, found: list[Any], kind: str) -> list[Any]:
    if not found:
        raise UsageError(f"samples.{kind} holds no {kind}; add some, or remove the key")
    return list(islice(cycle(found), count))


def _items(sources: tuple[SampleSource, ...], kind: str) -> Iterator[tuple[str, Any]]:
    for source in sources:
        if kind == "text" and source.url and Path(shown(source.url)).suffix.lower() in TABLE_SUFFIXES:
            raise UsageError(
                f"{shown(source.url)} is a table, whose lines are no samples; download it, and name the file"
            )
        if kind == "text" and source.file and Path(source.file).suffix.lower() in TABLE_SUFFIXES:
            yield from _items((SampleSource(dataset=source.file),), kind)
        elif source.file:
            yield source.file, read_bytes(Path(source.file), MAX_FILE_BYTES)
        elif source.url:
            yield shown(source.url), fetch(source)
        else:
            for row, item in enumerate(read_column(source, kind, count=64)):
                if item is not None:
                    yield f"row {row} of {source.dataset}", item


def _stored(name: str, item: Any, kind: str) -> io.BytesIO:
    """The encoded file, which a dataset keeps either inside itself or at a path."""
    if isinstance(item, dict) and item.get("bytes"):
        item = item["bytes"]
    elif isinstance(item, dict) and item.get("path"):
        item = _read_dataset_file(item["path"])
    if not isinstance(item, bytes):
        raise UsageError(f"{name} holds a {type(item).__name__} where {kind} is wanted; set column")
    return io.BytesIO(item)


def _read_dataset_file(path: str) -> bytes:
    from datasets.utils.file_utils import xopen

    try:
        with xopen(path, "rb") as file:
            return bytes(file.read(MAX_FILE_BYTES))
    except OSError as error:
        raise UsageError(f"cannot read {path}, which a dataset names: {error}; restore the file") from None


def _decode_image(name: str, item: Any) -> Image.Image:
    try:
        picture = ImageOps.exif_transpose(Image.open(_stored(name, item, "an image")))
        if picture.mode.startswith("I;16"):
            # Pillow would clip 16-bit grey to white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise UsageError(f"{name} is not a usable image ({type(error).__name__}); give a PNG or JPEG") from None


def _decode_audio(name: str, item: Any, rate: int) -> audio.Waveform:
    """The first seconds, in mono, at the model's rate."""
    import soundfile
    from scipy.signal import resample_poly

    if isinstance(item, dict) and "array" in item and "sampling_rate" in item:
        own_rate = int(item["sampling_rate"])
        sound = np.asarray(item["array"], dtype=np.float32)
        # Channels may come first or last, and are always the fewer.
        sound = (sound.mean(int(np.argmin(sound.shape))) if sound.ndim == 2 else sound)[: own_rate * MAX_AUDIO_SECONDS]
    else:
        try:
            with soundfile.SoundFile(_stored(name, item, "audio")) as file:
                own_rate = file.samplerate
                sound = file.read(own_rate * MAX_AUDIO_SECONDS, dtype="float32", always_2d=True).mean(axis=1)
        except soundfile.SoundFileError:
            raise UsageError(f"{name} is not audio that can be decoded; give WAV, FLAC, Ogg or MP3") from None
    if len(sound) < own_rate / 4:
        raise UsageError(f"{name} is shorter than a quarter of a second; give a longer clip")
    common = math.gcd(rate, own_rate)
    return np.asarray(resample_poly(sound, rate // common, own_rate // common), dtype=np.float32)
