"""Questions asked before any case runs."""

import platform
from importlib.metadata import version
from typing import Any

import psutil
import torch

from shardparity import checks, compat
from shardparity.core.importing import import_user_module, load_module_file
from shardparity.core.settings import Settings
from shardparity.parallelizers.loading import load_parallelizer
from shardparity.ranks.devices import find_devices


def environment(device: str) -> dict[str, Any]:
    devices = find_devices(device)
    return {
        "shardparity": version("shardparity"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": compat.transformers_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "cores": psutil.cpu_count(),
        "device": devices.type,
        "devices": devices.names,
    }


def parallelizer_for(settings: Settings, registering: dict[str, str]) -> Any:
    """Runs the user's code, so it is for processes that will not compute a reference."""
    for name in settings.imports:
        import_user_module(name)
    for name, file in registering.items():
        load_module_file(name, file)
    return load_parallelizer(settings.parallelizer)


def abilities(settings: Settings, registering: dict[str, str]) -> tuple[dict[str, str], bool]:
    """The method that the parallelizer lacks for each check that it cannot take, and whether it may decline."""
    parallelizer = parallelizer_for(settings, registering)
    needs = ((name, method) for name in checks.NAMES for method in checks.load_check(name).NEEDS)
    lacking = {name: method for name, method in needs if not hasattr(parallelizer, method)}
    return lacking, hasattr(parallelizer, "declines")
