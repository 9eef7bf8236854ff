"""Builds the model that a spec describes: the same one in every process."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from shardparity import compat
from shardparity.cases.spec import ModelSpec, Source
from shardparity.catalog.adapters import with_lora
from shardparity.catalog.checkpoints import checkpoint_config, load_checkpoint
from shardparity.catalog.configs import class_of
from shardparity.catalog.custom import call_factory
from shardparity.catalog.determinism import has_dropout, with_own_dropout
from shardparity.catalog.own_inputs import OwnInputs
from shardparity.catalog.recipes import recipe_for
from shardparity.catalog.shrinking.growth import Growth
from shardparity.catalog.tiny import full_size_config, tiny_config
from shardparity.catalog.weights import neutral_weights, randomize
from shardparity.system.errors import UnavailableError, UsageError, some_of
from shardparity.system.seeds import derive_seed
from shardparity.tensors.calling import call_with

MAX_TINY_PARAMETERS = 50_000_000


@dataclass
class Built:
    """A model on the CPU, in eval mode."""

    model: nn.Module
    own_inputs: OwnInputs | None = None
    notes: list[str] = field(default_factory=list)


def build(
    spec: ModelSpec,
    seed: int = 0,
    attention: str | None = None,
    growth: Growth | None = None,
    is_narrow: bool = False,
    folder: Path | None = None,
) -> Built:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "construction"))
        if spec.source is Source.FUNCTION:
            # It may build on an accelerator.
            torch.manual_seed(derive_seed(seed, "construction"))
            built = Built(*call_factory(spec.location, spec.factory))
            if attention:
                _set_attention(built.model, attention, spec)
        elif spec.is_checkpoint:
            model, missing = load_checkpoint(spec, attention, folder)
            note = f"seeded, since the checkpoint lacks them: {some_of(missing)}"
            built = Built(model, notes=[note] if missing else [])
        else:
            built = Built(_tiny_model(spec, seed, attention, growth, is_narrow))
            if is_narrow and (held := recipe_for(spec.model_type, spec.class_name, spec.recipes).narrow):
                built.notes.append(f"since rounding would flip a hard choice in this dtype, the config has {held}")
        if spec.has_lora:
            built.model = with_lora(built.model, spec.task)
            randomize(built.model, seed, only=[name for name, _ in built.model.named_parameters() if "lora_B" in name])
    if not spec.is_tiny and (neutral := neutral_weights(built.model)):
        randomize(built.model, seed, only=set(neutral))
        built.notes.append(f"redrawn, since all zeros or all ones would hide faults: {some_of(neutral)}")
    built.model.eval()
    return built


def _set_attention(model: Any, attention: str, spec: ModelSpec) -> None:
    if not hasattr(model, "set_attn_implementation"):
        raise UsageError(
            f"{spec.location} builds no transformers model, so it has no attention to set; drop --attention"
        )
    model.set_attn_implementation(attention)


def skeleton(spec: ModelSpec) -> nn.Module:
    """The model's modules and shapes, where they can be had without its weights."""
    if spec.source is Source.FUNCTION:
        return build(spec).model
    model_class = class_of(spec)
    config = checkpoint_config(spec) if spec.is_checkpoint else tiny_config(spec, model_class.config_class)
    with torch.device("meta"):
        return _construct(model_class, config, "eager")


def skeleton_as_loaded(spec: ModelSpec, attention: str | None) -> nn.Module:
    """Of a checkpoint. Any attention but the eager one is stood in for by the default, so that no kernel is fetched."""
    config = checkpoint_config(spec)
    is_eager = (attention or compat.attention_of(config)) == "eager"
    with torch.device("meta"):
        model: Any = _construct(class_of(spec), config, "eager" if is_eager else None)
    # T5's config class forces a tie, which loading then undoes.
    is_untied = config.get_config_dict(spec.location)[0].get("tie_word_embeddings") is False
    if is_untied and (head := model.get_output_embeddings()) and hasattr(head, "weight"):
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return cast(nn.Module, model)


def draws_in_training(spec: ModelSpec) -> bool:
    """A model that cannot be built gets no case for it. Its other cases say why."""
    try:
        built = build(spec) if spec.source is Source.FUNCTION else Built(skeleton(spec))
        if built.own_inputs is None:
            return has_dropout(built.model)
        arguments = built.own_inputs.arguments()
        # A user's own model may have its rates written into its code.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            before = torch.get_rng_state()
            call_with(with_own_dropout(built.model), arguments)
            return not torch.equal(before, torch.get_rng_state())
    except Exception:
        return False


def full_size_skeleton(spec: ModelSpec) -> nn.Module:
    """Of the model that a tiny one stands for."""
    model_class = class_of(spec)
    config = full_size_config(spec, model_class.config_class)
    with torch.device("meta"):
        return _construct(model_class, config, "eager")


def _tiny_model(spec: ModelSpec, seed: int, attention: str | None, growth: Growth | None, is_narrow: bool) -> nn.Module:
    model_class = class_of(spec)
    config = tiny_config(spec, model_class.config_class, growth, is_narrow)
    with _refusing_many_parameters(spec):
        model = _construct(model_class, config, attention)
    _require_tiny(spec, sum(weight.numel() for weight in model.parameters()), MAX_TINY_PARAMETERS)
    randomize(model, seed)
    return model


def _require_tiny(spec: ModelSpec, count: int, most: int) -> None:
    if count > most:
        raise UnavailableError(f"the shrunk config of {spec.class_name} still has {count:,} parameters or more")


def _refusing_many_parameters(spec: ModelSpec) -> contextlib.AbstractContextManager[Any]:
    """A layer registers its weights before it fills them, and so before they take any memory."""
    total = 0

    def count(_: nn.Module, __: str, weight: nn.Parameter) -> None:
        nonlocal total
        total += weight.numel()
        # A weight that is to be tied is made several times over.
        _require_tiny(spec, total, 8 * MAX_TINY_PARAMETERS)

    return nn.modules.module.register_module_parameter_registration_hook(count)


def _construct(model_class: Any, config: Any, attention: str | None) -> nn.Module:
    try:
        model: nn.Module = model_class._from_config(config, attn_implementation=attention, dtype=torch.float32)
    except ImportError as error:
        if package := re.search(r"requires the (\S+) library", str(error)):
            raise UnavailableError(f"{model_class.__name__} needs an optional package: {package[1]}") from error
        raise
    return model
