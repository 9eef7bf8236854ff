"""The typed config: every setting of a run, whether it came from a file or a flag."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationInfo, field_validator

from shardparity.config.base import CommaSeparated, Integer, Number, Section, folded, one_of
from shardparity.config.call_kinds import checked_kind
from shardparity.config.own_models import TARGET
from shardparity.config.parallelizers import DEFAULT_PARALLELIZER
from shardparity.config.plan import Plan
from shardparity.config.recipe import Recipe
from shardparity.config.samples import Samples, beside_config
from shardparity.config.training import GENTLE, Training

PROFILES = ("quick", "full", "pretrained")
DTYPES = ("float32", "bfloat16", "float16")
_DTYPE_SPELLINGS = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


Names = Annotated[tuple[str, ...], CommaSeparated]


def checked_shard(text: str) -> str:
    match = re.fullmatch(r"(\d{1,6})\s*/\s*(\d{1,6})", text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise ValueError(f"'{text}' is no shard; write I/N with I from 1 to N, such as 2/4")
    return f"{int(match[1])}/{int(match[2])}"


class PretrainedRow(Section):
    """One row of the `pretrained` profile."""

    checkpoint: str = Field(min_length=1)
    class_name: str | None = Field(None, alias="class")
    plan: Plan = Plan()
    options: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("checkpoint")
    @classmethod
    def _local_if_present(cls, value: str, info: ValidationInfo) -> str:
        return str(folder) if (folder := beside_config(value, info)).is_dir() else value


@dataclass(frozen=True)
class UserObjects:
    """Pickled objects that stand behind names in the settings."""

    parallelizer: bytes | None = None
    models: dict[str, bytes] = field(default_factory=dict)


def _has_a_target(table: dict[str, Any]) -> dict[str, Any]:
    if TARGET not in table:
        raise ValueError(f"this table has no {TARGET}; name the class or function that builds the model")
    return table


class Settings(Section):
    models: Names = ()
    profile: Annotated[str, one_of(PROFILES)] = "quick"
    checks: Annotated[tuple[Annotated[str, BeforeValidator(folded)], ...], CommaSeparated] = ()
    parallelizer: str = Field(DEFAULT_PARALLELIZER, min_length=1)
    imports: Names = ()
    plan: Plan = Plan()
    options: dict[str, JsonValue] = Field(default_factory=dict)

    dtype: Annotated[str, one_of(DTYPES, _DTYPE_SPELLINGS)] = "float32"
    device: Annotated[str, BeforeValidator(folded)] = "auto"
    attention: Annotated[str, one_of(("eager", "sdpa"))] | None = None
    extra_outputs: bool = True
    skip_calls: Annotated[tuple[Annotated[str, AfterValidator(checked_kind)], ...], CommaSeparated] = ()
    length_multiple: Integer = Field(1, ge=1, le=1024)
    rows_multiple: Integer = Field(1, ge=1, le=64)
    lora: bool = False
    cover: bool = False
    seed: Integer = Field(0, ge=0, lt=2**32)
    timeout: Number = Field(600, gt=0, le=10**6)
    atol: Annotated[Number, Field(ge=0)] | None = None
    rtol: Annotated[Number, Field(ge=0)] | None = None
    strict: bool = False
    out: str | None = None
    resume: bool = False
    failed_in: Annotated[str, Field(min_length=1)] | None = None
    expectations: Annotated[str, Field(min_length=1)] | None = None
    diagnosis: bool = True
    repro: Annotated[str, Field(min_length=1)] | None = None

    shard: Annotated[str, AfterValidator(checked_shard)] | None = None
    durations: Annotated[str, Field(min_length=1)] | None = None
    hardware: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    traces: Annotated[str, Field(min_length=1)] | None = None
    simulate: Annotated[str, Field(min_length=1)] | None = None

    shrink: bool = False
    layers: Annotated[Integer, Field(ge=1)] | None = None
    trust_remote_code: bool = False
    trust_pickles: bool = False
    hub_kernels: bool = False
    memory: Annotated[Number, Field(gt=0)] | None = None
    rank_memory: Annotated[Number, Field(gt=0)] | None = None
    recipes: dict[str, Recipe] = Field(default_factory=dict)

    training: Training = Training()
    samples: Samples = Samples()
    pretrained: tuple[PretrainedRow, ...] = ()
    own_models: dict[str, Annotated[dict[str, JsonValue], AfterValidator(_has_a_target)]] = Field(default_factory=dict)

    _config_file: "ConfigFile | None" = None
    _objects: UserObjects = UserObjects()

    @field_validator("models", mode="before")
    @classmethod
    def _only_names(cls, value: Any) -> Any:
        if any(isinstance(each, dict) for each in (value if isinstance(value, list) else [value])):
            raise ValueError("a model is given here by name; put its table under [own_models.NAME]")
        return value

    @classmethod
    def _advice(cls, key: str, known: list[str]) -> str:
        if key in (*Plan.model_fields, "cp"):
            return f"did you mean 'plan.{key}'?"
        if key in Training.model_fields:
            return f"did you mean 'training.{key}'?"
        return super()._advice(key, known)

    def loaded_from(self, config_file: "ConfigFile | None") -> "Settings":
        settings = self.model_copy()
        settings._config_file = config_file
        return settings

    def with_objects(self, objects: UserObjects) -> "Settings":
        settings = self.model_copy()
        settings._objects = objects
        return settings

    @property
    def objects(self) -> UserObjects:
        return self._objects

    @property
    def config_file(self) -> "ConfigFile | None":
        return self._config_file

    def for_checks(self) -> "Settings":
        """With the training defaults that depend on the run's seed and dtype filled in."""
        training = self.training
        gentle = {} if self.dtype == "float32" else GENTLE
        filled = {name: value for name, value in gentle.items() if name not in training.model_fields_set}
        filled |= {"seed": self.seed} if training.seed is None else {}
        return self.model_copy(update={"training": training.model_copy(update=filled)})


@dataclass(frozen=True)
class ConfigFile:
    path: str
    settings: Settings
    """Before any flag."""
