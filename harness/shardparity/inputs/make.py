"""Puts a batch together from whichever modalities the model's `forward` takes."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from shardparity.cases.spec import ModelSpec, Task
from shardparity.catalog.blame import is_the_models
from shardparity.catalog.classes import task_of
from shardparity.catalog.copying import copy_of
from shardparity.config.samples import Samples
from shardparity.inputs import audio, effect, image, others, placeholders, regions, series, text
from shardparity.inputs.batch import IGNORED, ROWS, Arguments, Batch, Form, Request, kind_of_batch
from shardparity.inputs.labels import make_labels
from shardparity.inputs.processors import Processors
from shardparity.system.errors import PlanError, UnavailableError, UsageError, one_line, some_of
from shardparity.tensors.contents import digest

_MODALITIES = {"image": image.forms, "audio": audio.forms, "series": series.forms}


@dataclass
class _Way:
    """How one model takes its inputs. A signature gives their names, and only a trial gives their layout."""

    forms: dict[str, Form]
    placeholders: dict[str, int] = field(default_factory=dict)
    has_labels: bool = True
    lacks: list[str] = field(default_factory=list)


_ways: WeakKeyDictionary[nn.Module, _Way] = WeakKeyDictionary()


def make_batch(
    model: nn.Module,
    spec: ModelSpec,
    seed: int = 0,
    samples: Samples | None = None,
    rows: int = ROWS,
    number: int = 0,
    needs_effect: bool = True,
) -> Batch:
    """`number` says which batch of a stream it is. No input has an effect through weights that are stand-ins."""
    request = Request(model, spec.task, seed + number, rows, number, spec.recipes)
    real = Processors(request, spec, samples or Samples()) if spec.is_checkpoint else None
    if model not in _ways:
        _ways[model] = _find_way(request, real, needs_effect)
    return _assemble(request, real, _ways[model])


def example_inputs(model: nn.Module, rows: int) -> Arguments:
    """Labelled inputs for any transformers model, made from its config alone."""
    request = Request(model, task_of(type(model)), rows=rows)
    # Its weights may be stand-ins, through which no input has an effect.
    return _assemble(request, None, _find_way(request, None, needs_effect=False)).labelled


def _find_way(request: Request, real: Processors | None, needs_effect: bool) -> _Way:
    """The first that the model runs on. Where there is none, the error is that of the one which got farthest."""
    failures: list[tuple[int, Exception]] = []
    # A forward pass may change a model.
    trial = replace(request, model=copy_of(request.model))
    found: _Way | None = None
    counts: dict[Form, int | Exception] = {}
    for way in _ways_to_try(request):
        # Another layout may suit the labels, but they are not worth a modality.
        if found and way.forms.keys() != found.forms.keys():
            continue
        calls: list[None] = []
        try:
            with _trying(calls):
                arguments, output = _try(trial, real, way, counts)
                if needs_effect:
                    _require_effect(trial, way, arguments, output)
        except (UsageError, UnavailableError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failures.append((len(calls), error))
            continue
        for modality in (name for name, forms in _MODALITIES.items() if forms(request) and name not in way.forms):
            way.lacks.append(
                f"it ran without {modality} inputs, since it took none of those that were made ({_farthest(failures)})"
            )
        if way.has_labels:
            return way
        found = found or way
    if found:
        return found
    furthest = max(failures, key=lambda each: each[0])[1]
    if not is_the_models(furthest):
        raise furthest
    raise UnavailableError(f"the unsplit model raised {_farthest(failures)}") from furthest


def _farthest(failures: list[tuple[int, Exception]]) -> str:
    return one_line(max(failures, key=lambda failure: failure[0])[1], 200)


@contextlib.contextmanager
def _trying(calls: list[None]) -> Iterator[None]:
    counting = nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(None))
    with counting, torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield


def _ways_to_try(request: Request) -> Iterator[_Way]:
    """Beside text, another modality may be left out."""
    offered = {name: found for name, forms in _MODALITIES.items() if (found := forms(request))}
    choices = ([*found, *[None] * request.takes("input_ids")] for found in offered.values())
    for chosen in product(*choices):
        yield _Way({name: form for name, form in zip(offered, chosen, strict=True) if form})


def _try(
    request: Request, real: Processors | None, way: _Way, counts: dict[Form, int | Exception]
) -> tuple[Arguments, Any]:
    """The arguments that the model ran on, and its output."""
    for modality, form in way.forms.items():
        if placeholders.placeholder(request, modality) is not None:
            way.placeholders[modality] = _count(request, modality, form, counts)
    try:
        arguments = _assemble(request, real, way).labelled
        output = _call(request, arguments)
    except UsageError:
        raise
    except Exception as error:
        way.has_labels = False
        arguments = _assemble(request, real, way).inputs
        output = _call(request, arguments)
        way.lacks.append(f"it ran without labels, since it did not take those that were made ({one_line(error, 120)})")
    return arguments, output


def _count(request: Request, modality: str, form: Form, counts: dict[Form, int | Exception]) -> int:
    """A tower is asked once for each form, though the form is tried beside each of another modality's."""
    if form not in counts:
        try:
            inputs = form(request) | others.described_arguments(request)
            counts[form] = placeholders.count_features(request, modality, inputs)
        except Exception as error:
            counts[form] = error
    if isinstance(count := counts[form], Exception):
        raise count
    return count


def _require_effect(request: Request, way: _Way, arguments: Arguments, output: Any) -> None:
    """Only beside text can a model answer without its other modalities."""
    for modality in (name for name in way.forms if name in effect.CONTENTS and request.takes("input_ids")):
        if effect.is_same_answer(output, _call(request, effect.with_other_contents(request, arguments, modality))):
            raise ValueError(f"its output does not depend on the {modality} inputs")


def _call(request: Request, arguments: Arguments) -> Any:
    """Every call draws the same random numbers, so that only the arguments make a difference."""
    weight = next(request.model.parameters())
    with torch.random.fork_rng(devices=[]):
        return request.model(**Batch(arguments).to(weight.device, weight.dtype).inputs)


def _assemble(request: Request, real: Processors | None, way: _Way) -> Batch:
    inputs = _text(request, real) if request.takes("input_ids") else {}
    if way.placeholders:
        inputs = placeholders.without_marks(request, inputs)
    for modality, count in way.placeholders.items():
        inputs = placeholders.spliced(request, inputs, modality, count)
    for modality, form in way.forms.items():
        # A processor's images differ in size, where placeholders are counted for one.
        is_processed = real and modality not in way.placeholders and modality != "series"
        inputs |= (real and is_processed and (real.pixels() if modality == "image" else real.sound())) or form(request)
    if request.takes("visual_attention_mask"):
        inputs |= regions.region_features(request)
    inputs |= others.further_arguments(request, inputs)

    targets = None
    if request.takes("decoder_input_ids") and not request.setting("use_decoder_only_language_model"):
        ids, mask = (real and real.target_tokens()) or text.target_tokens(request)
        inputs |= text.decoder_inputs(request, ids, mask)
        targets = ids.masked_fill(mask == 0, IGNORED)
    # Labels follow the padding even where the model takes no mask.
    padding = {name: value for name, value in inputs.items() if name == "attention_mask"}
    inputs = request.accepted(inputs) | others.described_arguments(request)
    if not inputs:
        raise UnavailableError(
            f"{type(request.model).__name__} takes no argument that can be made: {_signature(request)}"
        )
    labels = request.accepted(make_labels(request, padding | inputs, targets)) if way.has_labels else {}
    flat = frozenset(name for name, value in inputs.items() if _has_several_a_row(value, request.rows))
    labels = {name: each for name, each in labels.items() if name not in inputs}
    return kind_of_batch(inputs)(inputs, labels, real.notes if real else [], flat, tuple(way.lacks))


def _signature(request: Request) -> str:
    names = [name for name in inspect.signature(request.model.forward).parameters if name not in ("input", "kwargs")]
    return f"its forward takes {some_of(names)}" if names else "it has no forward"


def _has_several_a_row(value: object, rows: int) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) > rows and len(value) % rows == 0


def _text(request: Request, real: Processors | None) -> Arguments:
    tokens = (real and real.source_tokens()) or text.source_tokens(request)
    tokens |= text.companions(request, tokens)
    if request.task is Task.MULTIPLE_CHOICE:
        return {name: value.unflatten(0, (request.rows, text.CHOICES)) for name, value in tokens.items()}
    return tokens


def require_different_rows(batch: Batch, replicas: int) -> None:
    """Replicas that were dealt equal rows would agree without exchanging anything."""

    def contents(replica: int) -> tuple[str, ...]:
        leaves = tree_leaves(batch.dealt(replica, replicas).labelled)
        return tuple(digest(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))

    if replicas > 1 and (batch.rows < replicas or len(set(map(contents, range(replicas)))) < replicas):
        raise PlanError(f"its inputs have too few different rows for {replicas} replicas; give more, or use fewer")
