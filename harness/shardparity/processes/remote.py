"""Typed calls to an object in another process, whose class the caller need not import."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

Served = TypeVar("Served", covariant=True)
STACK_SIGNAL = signal.SIGUSR1


@dataclass(frozen=True)
class Raised:
    summary: str
    traceback: str
    time: float
    own: Exception | None
    """The error itself, where it is one that the harness gives a meaning."""


class Request(NamedTuple):
    worker: str
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(frozen=True)
class Remote(Generic[Served]):
    """A class as `module:Class`. A process makes one object of it, at the first call, and keeps that."""

    name: str

    def proxy(self, send: Callable[[Request], Any]) -> Served:
        """To mypy, the object itself. Each call of a method gives what `send` does."""
        return cast(Served, _Proxy(self.name, send))


class _Proxy:
    def __init__(self, worker: str, send: Callable[[Request], Any]) -> None:
        self._worker, self._send = worker, send

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self._send(Request(self._worker, method, arguments, keywords))
