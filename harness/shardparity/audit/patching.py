"""Wraps functions of libraries, as soon as the script imports them and no sooner."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original, and then its arguments. What this version of the library lacks is left out."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def after_import(name: str, then: Callable[[Any], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._is_finding = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec:
            wrap(spec.loader, "exec_module", self._run)
        return spec

    def _run(self, run: Callable[[Any], None], module: Any) -> None:
        run(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._then(module)
