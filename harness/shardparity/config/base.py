"""The base of everything that users write: typed, frozen, and strict about keys."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from shardparity.system.errors import UsageError, suggestion


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}; correct the value")
    return value


def folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def one_of(choices: tuple[str, ...], spellings: dict[str, str] | None = None) -> AfterValidator:
    def choose(value: str) -> str:
        word = value.lower().removeprefix("torch.")
        word = (spellings or {}).get(word, word)
        if word not in choices:
            raise ValueError(f"'{value}' is not known; {suggestion(word, choices)}")
        return word

    return AfterValidator(choose)


FLAGS = "the command line"
"""The source of values whose keys are to be named as flags."""

CommaSeparated = BeforeValidator(_listed)
Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        known = [field.alias or name for name, field in cls.model_fields.items()]
        tidy = tidy_keys(values)
        for key in tidy:
            if key not in known:
                raise ValueError(f"unknown key '{key}'; {cls._advice(key, known)}")
        return tidy

    @classmethod
    def _advice(cls, key: str, known: list[str]) -> str:
        return suggestion(key, known)

    @classmethod
    def parse(cls, values: Any, source: str, context: Mapping[str, Any] | None = None) -> Self:
        """Validate `values`, or raise a one-line UsageError that starts with `source`."""
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            path, message = _explain(error)
            place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
            if source == FLAGS:
                place, source = f"--{path[0]}".replace("_", "-") if path else "", ""
            raise UsageError(": ".join(filter(None, [source, place, message]))) from None


def tidy_keys(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Keys as a flag would spell them (`layers-per-stage`), or in other letter case, are the same key."""
    tidy: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).strip().lower().replace("-", "_")
        if name in tidy:
            raise ValueError(f"the key '{name}' is given twice; keep one")
        tidy[name] = value
    return tidy


def _explain(error: ValidationError) -> tuple[tuple[int | str, ...], str]:
    first = error.errors()[0]
    if first["type"] == "value_error":
        message = first["msg"].removeprefix("Value error, ")
    elif first["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", first["msg"])
        message = f"{first['input']!r:.60} is not known; {suggestion(str(first['input']), choices)}"
    elif first["type"] == "missing":
        message = "this key is required; add it"
    else:
        wanted = {"model_type": "a table of keys", "tuple_type": "a list"}.get(first["type"])
        rule = f"expected {wanted}" if wanted else first["msg"].replace("Input should", "should").split(",")[0]
        message = f"{rule}, not {first['input']!r:.60}; correct the value"
    return first["loc"], message
