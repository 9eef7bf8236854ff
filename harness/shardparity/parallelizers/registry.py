"""From pretrained class to pipelined class."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from shardparity.catalog import classes
from shardparity.parallelizers.pipelined import PipelinedModel
from shardparity.system.errors import UnavailableError, UsageError, suggestion
from shardparity.system.importing import note_registering_module

Class = TypeVar("Class", bound=type)
_REQUIRED = ("from_transformers", "parallelize", "deparallelize")
_classes: dict[type, type[PipelinedModel]] = {}


def register_pipelined(pretrained_class: type[nn.Module]) -> Callable[[Class], Class]:
    """A class decorator. `pipelined_class` and `--parallelizer builtin` then use that class, and not a generated one.

    ```python
    @register_pipelined(BertForMaskedLM)
    class MyBert(PipelinedModel, BertForMaskedLM):
        parallelizer = Mine()  # or override parallelize() and deparallelize()
    ```

    Name its module in `--imports`, so that the ranks load it. Under pytest, a `conftest.py` is enough.

    A library that keeps a registry of its own names that instead, as `--parallelizer module:REGISTRY`. It is a dict
    from pretrained class to pipelined class. Each class needs `parallelize()` and `deparallelize()`, which work in
    place. An instance is made by `from_transformers(model, plan)`, or without that by giving the model the subclass and
    a `plan` attribute. Where no model is named, `run` and pytest take every class in the registry.
    """

    def register(pipelined: Class) -> Class:
        if missing := [name for name in _REQUIRED if not callable(getattr(pipelined, name, None))]:
            raise UsageError(f"{pipelined.__name__} has no {missing[0]}(); define it, or inherit from PipelinedModel")
        use_class(pretrained_class, pipelined)
        note_registering_module(pipelined.__module__)
        return pipelined

    return register


def use_class(pretrained_class: type, pipelined: Any) -> None:
    _classes[pretrained_class] = pipelined


def pipelined_class(pretrained_class: type[nn.Module]) -> type[PipelinedModel]:
    """The `PipelinedModel` subclass of a model class: the registered one, or else one with the built-in splits.

    ```python
    # torchrun --nproc-per-node 2 script.py
    Pipelined = pipelined_class(GPT2LMHeadModel)
    model = Pipelined.from_pretrained_transformers("distilbert/distilgpt2", Plan(pp=2)).parallelize()
    output = model(torch.tensor([[464, 3290, 318]], device=model.device))  # the whole output, on both ranks
    model.deparallelize()
    ```
    """
    if not (isinstance(pretrained_class, type) and issubclass(pretrained_class, nn.Module)):
        raise UsageError(f"pipelined_class needs a model class, not {pretrained_class!r:.60}; pass type(model)")
    if issubclass(pretrained_class, PipelinedModel):
        return pretrained_class
    if pretrained_class not in _classes:
        _classes[pretrained_class] = _generate(pretrained_class)
    return _classes[pretrained_class]


def model_pairs(
    model_types: Iterable[str] | None = None,
) -> Iterator[tuple[type[nn.Module], type[PipelinedModel]]]:
    """Each (pretrained, pipelined) pair of these model types, or of every type that transformers can load."""
    known, seen = classes.specs_by_type(), set()
    names = [model_types] if isinstance(model_types, str) else model_types
    for model_type in known if names is None else names:
        if model_type not in known:
            raise UsageError(f"unknown model type '{model_type}'; {suggestion(model_type, known)[:200]}")
        for spec in known[model_type]:
            try:
                pretrained = classes.load_class(spec.class_name)
            except UnavailableError:
                if names is not None:
                    raise
                continue
            if pretrained not in seen:
                seen.add(pretrained)
                yield pretrained, pipelined_class(pretrained)


def _empty(pretrained_class: type[nn.Module]) -> PipelinedModel:
    """Users' pickles name this function, so it stays where it is."""
    return object.__new__(pipelined_class(pretrained_class))


def _generate(pretrained_class: type[nn.Module]) -> type[PipelinedModel]:
    # transformers reads a class's module to learn which attention and expert kernels it can switch to.
    namespace: dict[str, Any] = {"__module__": pretrained_class.__module__, "__doc__": pretrained_class.__doc__}
    # pickle finds a class by its name, and this one is in no module.
    namespace["__reduce_ex__"] = lambda model, _: (_empty, (pretrained_class,), model.__getstate__())
    return type(f"Pipelined{pretrained_class.__name__}", (PipelinedModel, pretrained_class), namespace)
