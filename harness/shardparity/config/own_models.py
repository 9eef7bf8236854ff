"""The user's own models that go by a name: registered in Python, or described in the config as a call."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from shardparity.system.errors import UsageError, refusing
from shardparity.system.importing import import_user_module, load_attribute
from shardparity.system.pickling import packed

Factory = TypeVar("Factory", bound=Callable[[], Any])
TARGET, ARGUMENTS, INPUTS = "_target_", "_args_", "_inputs_"
_registered: dict[str, Callable[[], Any]] = {}


def register_model(name: str) -> Callable[[Factory], Factory]:
    """A decorator that names a function which returns `(model, inputs)`, or a transformers model alone.

    Use it in a module that `--imports` names, in the parallelizer's module, or in a `conftest.py`. The name can then
    stand wherever a model is named.

    ```python
    @shardparity.register_model("my-net")
    def build():
        return MyNet(), {"states": torch.randn(5, 8)}
    ```
    """
    if not (isinstance(name, str) and name.strip()) or "," in name:
        raise UsageError(f'register_model needs a name without commas, not {name!r:.60}; write @register_model("mine")')

    def register(factory: Factory) -> Factory:
        _registered[name] = factory
        return factory

    return register


def registered_models() -> dict[str, bytes]:
    return {name: packed(factory, f"the model '{name}'") for name, factory in _registered.items()}


@dataclass(frozen=True)
class Described:
    """A table of the config, as a function that makes what it describes."""

    table: dict[str, Any]

    def __call__(self) -> Any:
        made = _make({key: value for key, value in self.table.items() if key != INPUTS})
        return (made, _make(self.table[INPUTS])) if INPUTS in self.table else made


def _make(value: Any) -> Any:
    if isinstance(value, list):
        return [_make(item) for item in value]
    if not isinstance(value, dict):
        return value
    parts = {key: _make(item) for key, item in value.items()}
    if TARGET not in parts:
        return parts
    name, arguments = parts.pop(TARGET), parts.pop(ARGUMENTS, [])
    if not (isinstance(name, str) and isinstance(arguments, list)):
        raise UsageError(f"{TARGET} must be a dotted name, and {ARGUMENTS} a list; correct the config")
    function = _find(name)
    with refusing(f"calling {name} raised", "correct its arguments in the config"):
        return function(*arguments, **parts)


def _find(name: str) -> Any:
    """`package.module.attribute`, where the module is as much of it as imports, or `module:attribute`."""
    if ":" in name:
        return load_attribute(name)
    module, *rest = name.split(".")
    while len(rest) > 1 and hasattr(package := import_user_module(module), "__path__"):
        if not isinstance(getattr(package, rest[0], package), ModuleType):
            break
        module = f"{module}.{rest.pop(0)}"
    return load_attribute(f"{module}:{'.'.join(rest)}")
