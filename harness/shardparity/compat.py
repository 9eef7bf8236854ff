"""Everything that differs between versions of transformers, or that leans on its private names."""

import contextlib
import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from importlib.metadata import version
from types import FrameType
from typing import Any, cast

import torch
import transformers
from torch import nn

_IS_VERSION_4 = transformers.__version__.startswith("4.")
_capturing: Any = import_module("transformers.utils." + ("generic" if _IS_VERSION_4 else "output_capturing"))
CACHE_NAMES = ("cache", "past_key_values")
_NO_ARGUMENTS = {"_out_features", "_out_indices", "out_features", "id2label", "label2id", "dtype", "torch_dtype"}


def cache_argument(model: nn.Module) -> str | None:
    """The name under which this model takes its key-value cache."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)


def constructor_arguments(config: Any) -> dict[str, Any]:
    """What a config's constructor takes, as opposed to what it derives, with this config's values."""
    kinds = [kind for kind in type(config).__mro__ if issubclass(kind, transformers.PretrainedConfig)]
    names = [field.name for field in dataclasses.fields(config)] if dataclasses.is_dataclass(config) else []
    names += [
        name
        for kind in kinds
        for name in inspect.signature(kind).parameters
        if hasattr(type(config), name) or name in vars(config)
    ]
    names += [name for name, value in vars(config).items() if isinstance(value, transformers.PretrainedConfig)]
    names += ["out_indices"] if "_out_indices" in vars(config) else []
    return {name: config_value(config, name) for name in names if name not in _NO_ARGUMENTS}


def make_config(kind: Any, values: dict[str, Any]) -> Any:
    """Version 4 takes some sub-configs as dicts alone, and prefers a timm backbone to the one that it is given."""
    if not _IS_VERSION_4:
        return kind(**values)
    if values.get("backbone_config") and "use_timm_backbone" in inspect.signature(kind).parameters:
        values = values | {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    try:
        return kind(**values)
    except TypeError:
        parts = {name: each for name, each in values.items() if isinstance(each, transformers.PretrainedConfig)}
        return kind(**values | {name: each.to_dict() for name, each in parts.items()})


def can_be_joined(kind: type) -> bool:
    """In version 4, GPT-2 and T5 have a `deparallelize` of their own, which only moves layers between GPUs."""
    method = getattr(kind, "deparallelize", None)
    return method is not None and not getattr(method, "__module__", "").startswith("transformers.")


def further_attributes(config: Any, known: Mapping[str, Any]) -> dict[str, Any]:
    """What a config was given that its class does not declare."""
    declared = {*known, *vars(type(config)()), "quantization_config"}
    return {name: value for name, value in vars(config).items() if name not in declared and not name.startswith("_")}


def overrides_by_layer(config: Any) -> dict[int, dict[str, Any]]:
    is_mixed = getattr(config, "is_heterogeneous", False)
    return {int(layer): own for layer, own in config.to_dict()["per_layer_config"].items()} if is_mixed else {}


def config_value(config: Any, name: str) -> Any:
    """A field that some layers override raises when it is read as an attribute."""
    return vars(config)[name] if name in vars(config) else getattr(config, name, None)


def unsplit_config(config: Any) -> Any:
    """A copy without transformers' own note of a split, with which saving would wait for the other ranks."""
    plain = copy.deepcopy(config)
    vars(plain).pop("distributed_config", None)
    return plain


def attention_implementation(model: nn.Module) -> str | None:
    return attention_of(getattr(model, "config", None))


def attention_of(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def name_like(source: Any, loaded: Any) -> None:
    """Forgets the temporary folder that a model came through."""
    for module in loaded.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.name_or_path = module.config._name_or_path = source.name_or_path


def output_collector() -> Any:
    """The lists into which hooks are gathering hidden states and attentions for the running forward."""
    if not _IS_VERSION_4:
        return _capturing._active_collector.get()
    # Version 4 keeps them in a local variable of the decorator around each model's forward.
    found, frame = [], cast(FrameType | None, sys._getframe())
    while frame := frame and frame.f_back:
        if "collected_outputs" in frame.f_code.co_cellvars:
            found.append(frame.f_locals["collected_outputs"])
    return found


@contextlib.contextmanager
def keeping_forwards(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Version 4 patches modules to collect their outputs, and leaves them so if the forward pass is cut short."""
    modules = [module for root in roots for module in root.modules()] if _IS_VERSION_4 else []
    before = {module: vars(module).get("forward") for module in modules}
    try:
        yield
    finally:
        for module, forward in before.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": forward} if forward else {})


def mend(model_class: type) -> None:
    """Transformer-XL calls `type_as(dtype=...)` on its positions, which torch does not take, and so cannot run."""
    if model_class.__module__.endswith("modeling_transfo_xl"):
        vars(sys.modules[model_class.__module__])["torch"] = _TorchForTransformerXL()
    if _IS_VERSION_4 and model_class.__module__.endswith("modeling_fsmt"):
        # Its decoder makes a cache from a config that it never kept.
        vars(sys.modules[model_class.__module__])["FSMTDecoder"].config = None


class _TorchForTransformerXL:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def arange(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        steps: torch.Tensor = torch.arange(*args, **kwargs)
        vars(steps)["type_as"] = steps.detach().to
        return steps


def capture_outputs_like(subclass: type, plain_class: type) -> None:
    """transformers notes what a class can output in its constructor, under the exact class."""
    recordable = getattr(plain_class, "_can_record_outputs", None)
    dict.__setitem__(_capturing._CAN_RECORD_REGISTRY, str(subclass), recordable)


def prepare_for_checkpoints() -> None:
    if not _IS_VERSION_4:
        import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")


def wrap_kernel_fetching(wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the `kernels` package's function, and then its arguments."""
    names = vars(import_module("transformers.integrations.hub_kernels"))
    if (name := "get_kernel" if _IS_VERSION_4 else "get_kernel_hub") in names:
        names[name] = partial(wrapper, names[name])


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def transformers_version() -> str:
    return version("transformers")
