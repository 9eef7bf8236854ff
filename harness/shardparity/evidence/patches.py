"""Evidence that the reference is the library's model. Building a user's model may import their parallelizer too."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from shardparity.system.importing import is_installed

_LIBRARIES = ("torch", "transformers")


def why_patched(model: nn.Module, parallelizer: str) -> str | None:
    """In the reference process. `parallelizer` is its name."""
    module = sys.modules.get(parallelizer.partition(":")[0].partition(".")[0]) if ":" in parallelizer else None
    file = getattr(module, "__file__", None)
    if file is None:
        return None
    home = str(Path(file).parent) if Path(file).stem == "__init__" else file
    for name, value in _library_attributes(model):
        source = _source_of(value)
        is_own = not source or source.startswith(
            tuple(path for each in _LIBRARIES for path in sys.modules[each].__path__)
        )
        if not is_own and (source.startswith(home) or not is_installed(source)):
            return (
                f"the reference is patched too: building the model imports the parallelizer, and {name} is then "
                f"replaced by code from {Path(source).name}. Build the model in a module that does not import it"
            )
    return None


def _library_attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    every = {kind for module in model.modules() for kind in type(module).__mro__}
    classes = [kind for kind in every if kind.__module__.partition(".")[0] in _LIBRARIES]
    modules = {"torch", "torch.nn.functional", *(kind.__module__ for kind in classes)}
    owners: list[Any] = [*classes, *(sys.modules[name] for name in modules)]
    for owner in owners:
        yield from ((f"{owner.__name__}.{name}", value) for name, value in list(vars(owner).items()))


def _source_of(value: Any) -> str:
    if inspect.isfunction(value):
        return value.__code__.co_filename
    is_layer = type(value) is type and issubclass(value, nn.Module)
    return (getattr(sys.modules.get(value.__module__), "__file__", None) or "") if is_layer else ""
