"""Where a user's own texts, images and audio come from, as the config states it."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from shardparity.config.base import Integer, Number, Section, folded


def beside_config(path: str, info: ValidationInfo) -> Path:
    """A path in a config file is relative to that file."""
    return Path((info.context or {}).get("folder", ".")) / Path(path).expanduser()


class SampleSource(Section):
    file: str | None = None

    url: str | None = None
    sha256: Annotated[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None, BeforeValidator(folded)] = None
    timeout: Number = Field(30, gt=0)
    retries: Integer = Field(3, ge=0, le=10)
    max_bytes: Integer = Field(64 * 2**20, gt=0)

    dataset: str | None = None
    name: str | None = None
    split: str | None = None
    column: str | None = None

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
    text: Sources = ()
    image: Sources = ()
    audio: Sources = ()

    @property
    def given(self) -> bool:
        return bool(self.text or self.image or self.audio)
