"""Stops the script before it writes a checkpoint of the audit's few steps, or destroys one that is there."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import patching
from .session import Session

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".tar", ".npz", ".pkl", ".h5", ".msgpack")
# What `torch.save` and pickle begin with.
_MAGIC = (b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")
_CACHES = ("torchinductor", ".triton", "torch_extensions", "__pycache__")
_WRITES = os.O_WRONLY | os.O_RDWR


def guard(session: Session) -> None:
    keeper = _Keeper(session)
    sys.addaudithook(keeper.on_event)
    # These two open their files in C, where no event is raised.
    for owner in (torch, torch.serialization):
        patching.wrap(owner, "save", keeper.saving("f"))
    patching.after_import("safetensors.torch", lambda each: patching.wrap(each, "save_file", keeper.saving("filename")))


class _Keeper:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._began = min(time.time(), (session.exchange.root / "request.json").stat().st_mtime)

    def saving(self, keyword: str) -> Callable[..., Any]:
        def save(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if path := self._path(args[1] if len(args) > 1 else kwargs.get(keyword)):
                self._writing(path, is_checkpoint=True)
            return run(*args, **kwargs)

        return save

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITES and not args[2] & os.O_APPEND and (path := self._path(args[0])):
                self._writing(path)
        elif event in ("os.remove", "os.rename", "os.truncate", "shutil.rmtree") and (path := self._path(args[0])):
            for each in path.rglob("*") if path.is_dir() else [path]:
                self._destroying(each)
            if event == "os.rename" and (target := self._path(args[1])):
                self._writing(target)

    def _path(self, name: Any) -> Path | None:
        if not isinstance(name, str | bytes | os.PathLike):
            return None
        path = Path(os.fsdecode(name)).absolute()
        is_ours = path.is_relative_to(self._session.exchange.root)
        return None if is_ours or any(part.startswith(_CACHES) for part in path.parts) else path

    def _writing(self, path: Path, is_checkpoint: bool = False) -> None:
        self._destroying(path, is_checkpoint)
        if self._session.record.updates and (is_checkpoint or path.suffix in _SUFFIXES):
            self._session.halt(f"it was about to save {path}")

    def _destroying(self, path: Path, is_checkpoint: bool = False) -> None:
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_mtime < self._began and (is_checkpoint or _is_checkpoint(path)):
                self._session.halt(f"it was about to overwrite or remove {path}")


def _is_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix in _SUFFIXES or file.read(4).startswith(_MAGIC)
