"""Enumerates model classes from transformers' own auto mappings."""

import inspect
import re
from functools import cache
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from shardparity import compat
from shardparity.cases.spec import ModelSpec, Task
from shardparity.system.errors import UnavailableError, one_line
from shardparity.system.files import read_fixture

# A class that takes images and sound beside text is filed under that, whatever else lists it.
_FIRST = (Task.IMAGE_TEXT_TO_TEXT, Task.MULTIMODAL_LM)
_LAST = (Task.BASE, Task.OTHER)
_ORDER = [*_FIRST, *(task for task in Task if task not in _FIRST + _LAST), *_LAST]
_MAPPING = re.compile(r"MODEL(?:_FOR_(\w+))?_MAPPING_NAMES")
_SPELLINGS = {
    None: Task.BASE,
    "SPEECH_SEQ_2_SEQ": Task.SPEECH_SEQ2SEQ,
    "SEQ_TO_SEQ_CAUSAL_LM": Task.SEQ2SEQ_LM,
    "NEXT_SENTENCE_PREDICTION": Task.NEXT_SENTENCE,
    "VISION_2_SEQ": Task.IMAGE_TEXT_TO_TEXT,
}


@cache
def specs_by_type() -> dict[str, tuple[ModelSpec, ...]]:
    """From every auto mapping. A type's classes come in the order of their tasks."""
    matches = filter(None, map(_MAPPING.fullmatch, dir(modeling_auto)))
    mappings = {match[0]: _SPELLINGS.get(match[1]) or Task.__members__.get(match[1], Task.OTHER) for match in matches}
    found: dict[str, dict[str, ModelSpec]] = {}
    for mapping, task in sorted(mappings.items(), key=lambda item: _ORDER.index(item[1])):
        for model_type, names in getattr(modeling_auto, mapping).items():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(model_type, {}).setdefault(name, ModelSpec(name, model_type, task))
    return {model_type: tuple(specs.values()) for model_type, specs in sorted(found.items())}


def leading_specs() -> list[ModelSpec]:
    """For each type the class that stands for it: the first, which has a head and all modalities if any has."""
    return [specs[0] for specs in specs_by_type().values()]


@cache
def specs_by_class() -> dict[str, ModelSpec]:
    # Types borrow classes, as gpt-sw3 does GPT-2's. The type that a class is named for comes last, and so wins.
    every = [spec for specs in reversed(specs_by_type().values()) for spec in specs]
    every.sort(key=lambda spec: spec.class_name.lower().startswith(re.sub("[-_]", "", spec.model_type)))
    return {spec.class_name: spec for spec in [*every, *core_specs()]}


def core_specs() -> list[ModelSpec]:
    families = read_fixture("families.toml")["core"]
    return [spec for family in families for spec in specs_by_type().get(family, ()) if spec.task.is_core]


def specs_outside_the_core() -> list[ModelSpec]:
    """Types that share a class, as gpt-sw3 does GPT-2's, have its cases in common."""
    core = {spec.class_name for spec in core_specs()}
    names = dict.fromkeys(spec.class_name for spec in leading_specs() if spec.class_name not in core)
    return [specs_by_class()[name] for name in names]


def task_of(model_class: type) -> Task:
    """The task of a class or of its nearest mapped ancestor. Any other is run without labels."""
    known = specs_by_class()
    return next((known[base.__name__].task for base in model_class.__mro__ if base.__name__ in known), Task.BASE)


def shifts_labels(model_class: Any) -> bool:
    """Its loss is for predicting each token of its input from those before it."""
    return task_of(model_class).decodes and "decoder_input_ids" not in inspect.signature(model_class.forward).parameters


def load_class(name: str) -> Any:
    try:
        found = getattr(transformers, name)
    except (AttributeError, ImportError) as error:
        raise UnavailableError(f"transformers cannot load {name}: {one_line(error)}") from error
    if getattr(found, "is_dummy", False):
        raise UnavailableError(f"{name} needs an optional package: {', '.join(map(str, found._backends))}")
    compat.mend(found)
    return found


def find_class(name: str) -> ModelSpec | None:
    """The tiny spec of any model class in transformers, whether or not a mapping lists it."""
    if name in specs_by_class():
        return specs_by_class()[name]
    found = getattr(transformers, name, None) if name.isidentifier() else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        return None
    model_type = getattr(getattr(found, "config_class", None), "model_type", None)
    return ModelSpec(name, model_type, Task.BASE) if model_type else None
