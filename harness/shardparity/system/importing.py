"""Loads the user's own code by name."""

import re
import sys
import sysconfig
from functools import lru_cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from shardparity.system.errors import UsageError, nearest, one_line

INSTALLED_PACKAGE = re.compile(r".*/(site|dist)-packages/[^/]+")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_registering_modules: dict[str, str] = {}


@lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    return bool(INSTALLED_PACKAGE.match(file)) or file.startswith((_STANDARD_LIBRARY, "<"))


def is_on_the_path(name: str, file: str) -> bool:
    """Another process that imports `name` would get this file."""
    top = PathFinder.find_spec(name.partition(".")[0])
    places = [top.origin or "", *(top.submodule_search_locations or ())] if top else []
    return any(place and file.startswith(place) for place in places)


def look_in_current_folder() -> None:
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)


def import_user_module(name: str) -> ModuleType:
    look_in_current_folder()
    try:
        return import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"there is no module '{name}'; put it in the current folder or on PYTHONPATH, and name it without .py"
            ) from None
        raise UsageError(f"importing '{name}' raised {one_line(error)}; mend that module") from None


def load_attribute(reference: str) -> Any:
    """The object that `module:attribute` names."""
    module_name, _, attribute = reference.partition(":")
    module = import_user_module(module_name)
    try:
        return resolve_name(reference)
    except (AttributeError, ValueError):
        match = nearest(attribute, dir(module))
        advice = f"did you mean '{match}'?" if match else "name one as module:attribute"
        raise UsageError(f"the module '{module_name}' has no '{attribute}'; {advice}") from None


def note_registering_module(name: str) -> None:
    _registering_modules[name] = getattr(sys.modules.get(name), "__file__", None) or ""


def registering_modules() -> dict[str, str]:
    """The name and file of each module that has registered a pipelined class or a policy in this process.

    Ranks are other processes. Unless they load these too, they would test the generated class instead.
    """
    return dict(_registering_modules)


def load_module_file(name: str, file: str) -> None:
    """Imports a module that may not be on the path, such as a conftest.py."""
    if getattr(sys.modules.get(name), "__file__", None) == file:
        return
    spec = spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise UsageError(f"the ranks cannot import '{name}', which registers a class or a policy; move it to a file")
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
