"""Becomes the `sitecustomize` of every Python process of the script. It waits for the script itself to import torch."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def _announce(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / "processes" / str(os.getpid())).touch()


def _start() -> None:
    path = Path(__file__).parent
    _announce(path.parent)
    os.register_at_fork(after_in_child=lambda: _announce(path.parent))
    imports = importlib.import_module("shardparity_audit.patching")
    imports.after_import("torch", lambda _: importlib.import_module("shardparity_audit.recorder").install(path.parent))

    others = [entry for entry in sys.path if Path(entry) != path]
    if (hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and hidden.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _start()
