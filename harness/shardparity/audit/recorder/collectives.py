"""Notes the collectives that the script's own code runs, as against those of a wrapper."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from .. import patching

_GATHERS = ("allgather", "_allgather_base", "all_gather_single")
_OTHERS = ("allreduce", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "scatter", "send", "recv")
_EXCHANGES = ("alltoall", "alltoall_base", "all_to_all_single")
_PASSING_ON = ("distributed_c10d", "c10d_logger", "shardparity_audit.patching")


class Collectives:
    def __init__(self) -> None:
        self.count = self.gathers = 0
        for name in (*_GATHERS, *_OTHERS, *_EXCHANGES) if dist.is_available() else ():
            patching.wrap(dist.ProcessGroup, name, partial(self._run, name))

    def _run(self, name: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame and frame.f_globals["__name__"].endswith(_PASSING_ON):
            frame = frame.f_back
        caller = frame.f_globals["__name__"] if frame else "torch."
        if caller == "torch.distributed.nn.functional" or not caller.startswith(("torch.", "deepspeed.")):
            self.count, self.gathers = self.count + 1, self.gathers + (name in _GATHERS)
        return run(*args, **kwargs)
