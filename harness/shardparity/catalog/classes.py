"""Enumerates model classes from transformers' own auto mappings."""

import re
from functools import cache
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from shardparity.core.errors import UnavailableError, one_line
from shardparity.core.files import read_fixture
from shardparity.core.spec import ModelSpec, Task

_MAPPINGS = {
    Task.SPEECH_SEQ2SEQ: "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    Task.SEQ2SEQ_LM: "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    Task.CAUSAL_LM: "MODEL_FOR_CAUSAL_LM",
    Task.MASKED_LM: "MODEL_FOR_MASKED_LM",
    Task.SEQUENCE_CLASSIFICATION: "MODEL_FOR_SEQUENCE_CLASSIFICATION",
    Task.TOKEN_CLASSIFICATION: "MODEL_FOR_TOKEN_CLASSIFICATION",
    Task.QUESTION_ANSWERING: "MODEL_FOR_QUESTION_ANSWERING",
    Task.MULTIPLE_CHOICE: "MODEL_FOR_MULTIPLE_CHOICE",
    Task.NEXT_SENTENCE: "MODEL_FOR_NEXT_SENTENCE_PREDICTION",
    Task.IMAGE_CLASSIFICATION: "MODEL_FOR_IMAGE_CLASSIFICATION",
    Task.AUDIO_CLASSIFICATION: "MODEL_FOR_AUDIO_CLASSIFICATION",
    Task.CTC: "MODEL_FOR_CTC",
    Task.PRETRAINING: "MODEL_FOR_PRETRAINING",
    Task.BASE: "MODEL",
}


@cache
def specs_by_type() -> dict[str, tuple[ModelSpec, ...]]:
    found: dict[str, dict[str, ModelSpec]] = {}
    for task in Task:
        for model_type, names in getattr(modeling_auto, f"{_MAPPINGS[task]}_MAPPING_NAMES").items():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(model_type, {}).setdefault(name, ModelSpec(name, model_type, task))
    return {model_type: tuple(specs.values()) for model_type, specs in sorted(found.items())}


@cache
def specs_by_class() -> dict[str, ModelSpec]:
    # Types borrow classes, as gpt-sw3 does GPT-2's. The type that a class is named for comes last, and so wins.
    every = [spec for specs in reversed(specs_by_type().values()) for spec in specs]
    every.sort(key=lambda spec: spec.class_name.lower().startswith(re.sub("[-_]", "", spec.model_type)))
    return {spec.class_name: spec for spec in [*every, *core_specs()]}


def core_specs() -> list[ModelSpec]:
    families = read_fixture("families.toml")["core"]
    return [spec for family in families for spec in specs_by_type().get(family, ())]


def task_of(model_class: type) -> Task:
    """The task of a class or of its nearest mapped ancestor. Any other is run without labels."""
    known = specs_by_class()
    return next((known[base.__name__].task for base in model_class.__mro__ if base.__name__ in known), Task.BASE)


def load_class(name: str) -> Any:
    try:
        return getattr(transformers, name)
    except (AttributeError, ImportError) as error:
        raise UnavailableError(f"transformers cannot load {name}: {one_line(error)}") from error


def find_class(name: str) -> ModelSpec | None:
    """The tiny spec of any model class in transformers, whether or not a mapping lists it."""
    if name in specs_by_class():
        return specs_by_class()[name]
    found = getattr(transformers, name, None) if name.isidentifier() else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        return None
    model_type = getattr(getattr(found, "config_class", None), "model_type", None)
    return ModelSpec(name, model_type, Task.BASE) if model_type else None
