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
    """One row of the `pretrained` profile. Your rows run after those of `fixtures/pretrained.toml`.

    ```toml
    [[pretrained]]
    checkpoint = "checkpoints/step-900"
    class = "BertForSequenceClassification"
    plan = { pp = 3 }
    options = { layers_per_stage = [2, -1, -1] }
    ```
    """

    checkpoint: str = Field(min_length=1)
    """A folder or a hub id."""
    class_name: str | None = Field(None, alias="class")
    """The class to load it as. By default, the one that its config names."""
    plan: Plan = Plan()
    """This row's [plan](#the-plan)."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the parallelizer."""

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
    """Every setting of a run.

    Settings come from `--config FILE`. Without that flag, they come from the current folder's `shardparity.toml`,
    `shardparity.yaml` or `shardparity.yml`, or from `[tool.shardparity]` in its `pyproject.toml`. `--no-config` reads
    no file. Flags win over the file, and `--set KEY=VALUE` replaces the whole value of any key.

    ```toml
    models = ["bert", "google-t5/t5-small"]
    dtype = "bfloat16"

    [plan]
    pp = 3
    layers_per_stage = [1, -1, -1]
    ```

    Keys ignore letter case, and `-` equals `_`. An unknown key is refused, and the nearest right one is suggested.
    Paths under `samples` and `pretrained` are relative to the config file, and all others to the current folder.
    """

    models: Names = ()
    """The [models](models.md#naming-a-model) for `run` and pytest. They replace the models of the `quick` or `full`
    profile, and pick rows of `pretrained` by checkpoint. `--models` drops the file's `profile`.
    """
    profile: Annotated[str, one_of(PROFILES)] = "quick"
    """`quick`, `full` or `pretrained`: see [profiles](ci.md#profiles). `--profile` drops the file's `models`."""
    checks: Annotated[tuple[Annotated[str, BeforeValidator(folded)], ...], CommaSeparated] = ()
    """Any of the [checks](checks.md) `forward`, `roundtrip`, `gradients`, `training`, `dropout`, `generate` and
    `checkpoint`. By default, all that apply.
    """
    parallelizer: str = Field(DEFAULT_PARALLELIZER, min_length=1)
    """The code under test: `builtin`, an [adapter](parallelizers.md#a-librarys-parallelizer), the name of an entry
    point, or your own as `module:attribute`.
    """
    imports: Names = ()
    """Modules that register models, pipelined classes or tensor-parallel policies. Every rank imports them."""
    plan: Plan = Plan()
    """How the model is split. See [the plan](#the-plan)."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the parallelizer. The value of the flag is read as JSON, or else as text."""

    dtype: Annotated[str, one_of(DTYPES, _DTYPE_SPELLINGS)] = "float32"
    """`float32`, `bfloat16` (`bf16`) or `float16` (`fp16`)."""
    device: Annotated[str, BeforeValidator(folded)] = "auto"
    """`cpu`, `cuda`, `cuda:1`, or any accelerator that torch finds. See [devices](hardware.md#devices)."""
    attention: Annotated[str, one_of(("eager", "sdpa"))] | None = None
    """Test with `eager` or `sdpa` alone. By default a model uses its own, and a tiny one is tested with `eager` as
    well.
    """
    extra_outputs: bool = True
    """Whether `forward` also asks for hidden states, attentions and a step on the cache."""
    skip_calls: Annotated[tuple[Annotated[str, AfterValidator(checked_kind)], ...], CommaSeparated] = ()
    """[Kinds of call](calls.md#kinds-of-call) that the split is not meant for. The case's id stays the same."""
    length_multiple: Integer = Field(1, ge=1, le=1024)
    """Make only texts whose length is a multiple of this. `generate` is then `unsupported`."""
    rows_multiple: Integer = Field(1, ge=1, le=64)
    """Make only calls whose number of rows is a multiple of this, as a pipeline's schedule may need."""
    lora: bool = False
    """Make a `PeftModel` of the model, with a LoRA adapter on every linear layer but the head. Needs the `lora` extra.
    """
    cover: bool = False
    """List the lines that no call reached, in your parallelizer's file and in the other files of its project that ran,
    apart from the model's own. Code that `torch.compile` has compiled counts as not reached, and so does a backward
    function on an accelerator. Needs the `cover` extra.
    """
    seed: Integer = Field(0, ge=0, lt=2**32)
    """The seed for weights and inputs."""
    timeout: Number = Field(600, gt=0, le=10**6)
    """Seconds that the ranks may take for a case. Loading the model and running it unsplit may take an hour. Importing
    and making your parallelizer may take two minutes, or this long if that is more.
    """
    atol: Annotated[Number, Field(ge=0)] | None = None
    """Judge by [`allclose`](verdict.md#a-fixed-tolerance) with this absolute tolerance, and not by noise."""
    rtol: Annotated[Number, Field(ge=0)] | None = None
    """The same, with this relative tolerance."""
    strict: bool = False
    """Fail the run on a skip."""
    out: str | None = None
    """The [run file](run-file.md). By default, a new file in `reports/`."""
    resume: bool = False
    """Keep the results that are in `out`, and run the other cases. See [resuming](failures.md#resuming-a-run)."""
    failed_in: Annotated[str, Field(min_length=1)] | None = None
    """Run only the cases that were unexpected in this run file, or in this folder's newest `run-*.json`."""
    expectations: Annotated[str, Field(min_length=1)] | None = None
    """A file of [known failures](ci.md#known-failures), or `transformers` for the one that is shipped."""
    diagnosis: bool = True
    """Whether a mismatch is run again to [find the module](diagnosis.md) where it begins."""
    repro: Annotated[str, Field(min_length=1)] | None = None
    """A folder that gets [a script](diagnosis.md#a-script-for-a-bug-report) for each failure."""

    shard: Annotated[str, AfterValidator(checked_shard)] | None = None
    """`I/N` runs the I-th of N [shares](ci.md#shards) of the cases, counting from 1."""
    durations: Annotated[str, Field(min_length=1)] | None = None
    """An earlier run file, by whose times the shards are balanced. Every shard must be given the same one."""
    hardware: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The label that reports and known failures know this machine by. By default, the names of its devices."""
    traces: Annotated[str, Field(min_length=1)] | None = None
    """A folder that gets a torch profiler trace for each case and rank."""
    simulate: Annotated[str, Field(min_length=1)] | None = None
    """A context manager, as `module:attribute`, under which the model runs, such as a `TorchDispatchMode`. It is judged
    [as a device would be](hardware.md#a-device-that-computes-badly).
    """

    shrink: bool = False
    """Read only the checkpoint's config, and test [a tiny model like it](large-models.md#a-tiny-model-like-yours)."""
    layers: Annotated[Integer, Field(ge=1)] | None = None
    """Keep this many of a checkpoint's [first layers](large-models.md#the-first-layers), and load no others."""
    trust_remote_code: bool = False
    """Run the code that comes with a checkpoint."""
    trust_pickles: bool = False
    """Read weights that are a pickle, such as `pytorch_model.bin`, with torch's `weights_only` loader. Otherwise a
    model that has no other weights is refused.
    """
    hub_kernels: bool = False
    """Let the split model fetch and run kernels from the Hub. Otherwise no model gets them, whatever `USE_HUB_KERNELS`
    or a checkpoint's `attn_implementation` says. The unsplit model never does. The result names the kernels, and is
    `unsupported` if none was loaded. This has not been run with a real kernel.
    """
    memory: Annotated[Number, Field(gt=0)] | None = None
    """The [memory](large-models.md#memory) in GiB that real weights may take. By default, most of what is free."""
    rank_memory: Annotated[Number, Field(gt=0)] | None = None
    """End a case when a rank and the processes that it started hold more GiB than this. By default, a rank is stopped
    once it has grown by 512 MiB in this case and less than that is free.
    """
    recipes: dict[str, Recipe] = Field(default_factory=dict)
    """One table per model type or class. See [recipes](#recipes)."""

    training: Training = Training()
    """How the checks train. See [training](#training)."""
    samples: Samples = Samples()
    """Your own texts, images and audio. See [samples](#samples)."""
    pretrained: tuple[PretrainedRow, ...] = ()
    """Further rows of [the pretrained table](#the-pretrained-table)."""
    own_models: dict[str, Annotated[dict[str, JsonValue], AfterValidator(_has_a_target)]] = Field(default_factory=dict)
    """One table per [model of your own](models.md#a-name-for-your-model), which says what to call to build it. A config
    that has one runs code, as `imports` does.
    """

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
