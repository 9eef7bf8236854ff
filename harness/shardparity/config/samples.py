"""Where a user's own texts, images and audio come from, as the config states it."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from shardparity.config.base import Integer, Number, Section, folded


def beside_config(path: str, info: ValidationInfo) -> Path:
    """A path in a config file is relative to that file."""
    return Path((info.context or {}).get("folder", ".")) / Path(path).expanduser()


class SampleSource(Section):
    """Where samples come from: exactly one of `file`, `url` and `dataset`. A path or a URL may stand alone."""

    file: str | None = None
    """A file of up to 256 MiB. A text file has one sample per line. A CSV, TSV, JSON or Parquet file is read as a
    dataset.
    """

    url: str | None = None
    """An address to download, which must not be of a table. The copy is kept in `SHARDPARITY_CACHE`, or else in
    `~/.cache/shardparity`.
    """
    sha256: Annotated[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None, BeforeValidator(folded)] = None
    """The download's digest. Without it, a cached copy is never refreshed."""
    timeout: Number = Field(30, gt=0)
    """Seconds per attempt to download."""
    retries: Integer = Field(3, ge=0, le=10)
    """How often a download is tried again."""
    max_bytes: Integer = Field(64 * 2**20, gt=0)
    """The largest download."""

    dataset: str | None = None
    """A hub id, a folder, or a CSV, TSV, JSON, Parquet or text file. All but CSV and TSV need the `datasets` extra,
    though not torchcodec. A CSV's fields may be separated by commas, semicolons, tabs or bars, and its first row is the
    header. A title above that, or a row with more fields, is refused.
    """
    name: str | None = None
    """The name of the dataset's configuration."""
    split: str | None = None
    """The dataset's split. By default, the first."""
    column: str | None = None
    """The dataset's column. By default, the one that fits."""

    @field_validator("file")
    @classmethod
    def _existing_file(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None:
            return None
        path = beside_config(value, info)
        if not path.is_file():
            raise ValueError(f"there is no file {path}; give a path relative to the config file")
        return str(path.resolve())

    @field_validator("dataset")
    @classmethod
    def _local_if_present(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value and (path := beside_config(value, info)).exists():
            return str(path.resolve())
        return value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        own_keys = {
            "file": set(),
            "url": {"sha256", "timeout", "retries", "max_bytes"},
            "dataset": {"name", "split", "column"},
        }
        kinds = [kind for kind in own_keys if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError("give exactly one of file, url and dataset")
        if stray := self.model_fields_set - own_keys[kinds[0]] - set(kinds):
            raise ValueError(f"'{min(stray)}' does not go with {kinds[0]}; remove it")
        if self.url and not self.url.lower().startswith(("http://", "https://")):
            raise ValueError("url must start with http:// or https://; use file for a local path")
        return self


def _sources(value: Any) -> Any:
    """One source may stand without a list, and a file or URL without a table."""
    entries = value if isinstance(value, list | tuple) else [value]
    return [{"url" if "://" in entry else "file": entry} if isinstance(entry, str) else entry for entry in entries]


Sources = Annotated[tuple[SampleSource, ...], BeforeValidator(_sources)]


class Samples(Section):
    """What a real checkpoint's tokenizer or processor turns into inputs.

    Without yours, it gets sample texts, drawn images and synthesized sound. Tiny models have no processor, and take no
    samples.

    ```toml
    [samples]
    text = "prompts.txt"
    image = ["cat.jpg", { url = "https://example.org/dog.png", retries = 5 }]
    audio = { dataset = "recordings", split = "test", column = "audio" }
    ```

    A batch has three rows, or with replicas two per replica and one more. They take the first samples, which are
    repeated if there are too few. Pairs, choices and targets take the texts that follow.
    """

    text: Sources = ()
    """One [source](#a-source-of-samples) of texts, or a list. Texts are cut to 128 tokens."""
    image: Sources = ()
    """The same for images, which are turned upright and made RGB."""
    audio: Sources = ()
    """The same for WAV, FLAC, Ogg or MP3 audio, which is cut to 10 seconds, mixed to mono and resampled."""

    @property
    def given(self) -> bool:
        return bool(self.text or self.image or self.audio)
