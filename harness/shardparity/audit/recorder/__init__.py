"""Watches a script from within each of its processes. It runs no collective, draws nothing and changes no number."""

import faulthandler
import os
import signal
import sys
from pathlib import Path

from ..exchange import Exchange


def install(folder: Path) -> None:
    # Last, so that the script's own cloudpickle is preferred.
    sys.path.append(str(folder / "spare"))
    from . import backward, calls, checkpoints, deepspeed, gradients, loaders, optimizers, session

    exchange = Exchange(folder)
    if exchange.is_closed:
        os._exit(1)
    # A signal that is ignored by default, and that schedulers do not use.
    stacks = os.open(exchange.stacks / str(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(signal.SIGURG, stacks, all_threads=False)

    recording = session.Session(exchange)
    module_calls = calls.Calls(recording, loaders.Loaders(recording))
    held = gradients.Gradients(recording)
    backward.BackwardPasses(recording, module_calls, held)
    deepspeed.follow(recording, held, optimizers.Optimizers(recording, held))
    checkpoints.guard(recording)
