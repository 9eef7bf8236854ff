"""What plain `from_pretrained` does not bring back of a model that was saved."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from shardparity.parallelizers.training.merged import own_buffers
from shardparity.system.errors import one_line, some_of
from shardparity.tensors.digests import digest

_PROVENANCE = {"_name_or_path", "architectures", "dtype", "transformers_version", "problem_type", "_from_model_config"}


def lost_by_from_pretrained(like: Any, folder: Path, saved: dict[str, Any], must_load: bool = False) -> str:
    try:
        loaded, report = type(like).from_pretrained(folder, output_loading_info=True)
    except Exception as error:
        if must_load:
            raise
        return f"everything, since it raised {one_line(error)}"
    lost = [name for name, weight in loaded.named_parameters() if {digest(weight)} != saved.get(f"weight of {name}")]
    reported = {name: kind for kind in ("missing", "unexpected") for name in report[f"{kind}_keys"]}
    lost = [name for name in lost if name not in reported] + [f"{name} ({kind})" for name, kind in reported.items()]
    lost += [name for name, each in own_buffers(loaded).items() if {digest(each)} != saved.get(f"buffer {name}")]
    settings = _settings(loaded)
    lost += [name for name, value in _settings(like).items() if settings.get(name) != value]
    lost += [f"the tie of {name}" for name in _tied(like) ^ _tied(loaded)]
    return some_of(sorted(lost))


def _settings(model: Any) -> dict[str, str]:
    """Those that are set, since a forward pass fills some in."""
    configs = {name: getattr(model, name, None) for name in ("config", "generation_config")}
    fields = (
        (name, key, value) for name, config in configs.items() if config for key, value in config.to_dict().items()
    )
    return {
        f"{name}.{key}": json.dumps(_without_provenance(value), sort_keys=True, default=str)
        for name, key, value in fields
        if value is not None and key not in _PROVENANCE
    }


def _without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _without_provenance(item) for key, item in value.items() if key not in _PROVENANCE}


def _tied(model: nn.Module) -> set[str]:
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
