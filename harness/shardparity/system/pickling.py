"""Objects on their way to other processes."""

import io
import pickle
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

import cloudpickle

from shardparity.system.errors import UsageError, one_line
from shardparity.system.importing import is_installed, is_on_the_path

Item = TypeVar("Item")


@dataclass(frozen=True)
class Pickled(Generic[Item]):
    """On its way from one worker to another. The main process passes it on unopened, since it holds tensors."""

    data: bytes | Path

    def load(self) -> Item:
        with io.BytesIO(self.data) if isinstance(self.data, bytes) else self.data.open("rb") as file:
            item: Item = pickle.load(file)
        return item


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        """A function that says both `dist` and `.config` is taken to need `torch.distributed.config`, an odd module."""
        if isinstance(thing, ModuleType) and type(thing) is not ModuleType:
            return import_module, (thing.__name__,)
        return super().reducer_override(thing)


def packed(thing: Any, what: str) -> bytes:
    """Code from a module that a worker could not import, as pytest's test modules are, travels by value."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [each for each in modules_out_of_reach() if each.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := io.BytesIO()).dump(thing)
        return file.getvalue()
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to the ranks: {one_line(error, 160)}; give it as module:attribute"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def modules_out_of_reach() -> list[ModuleType]:
    return [each for name, each in list(sys.modules.items()) if _is_out_of_reach(name, each)]


def name_of(thing: Any) -> str:
    """`module:attribute` for a function or a class, and the class's name in brackets for any other object."""
    name = getattr(thing, "__qualname__", None)
    return f"{thing.__module__}:{name}" if isinstance(name, str) else f"<{type(thing).__name__}>"


def _is_out_of_reach(name: str, module: Any) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType and module.__name__ == name else None
    if not isinstance(file, str) or name.partition(".")[0] in ("__main__", "shardparity") or is_installed(file):
        return False
    # pytest rewrites a test module's assertions, and may import it under a name that it made up.
    is_rewritten = "@py_builtins" in vars(module)
    return is_rewritten or (not is_on_the_path(name, file) and "." not in name)
