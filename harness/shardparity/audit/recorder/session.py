"""One process's record, from its first call to where the script is stopped."""

import atexit
import contextlib
import functools
import os
import pickle
import platform
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo

from .. import patching
from ..exchange import Exchange, Halt, Progress
from ..memory import refusal
from ..pieces import Local, Piece, Store, UnjudgeableError
from ..records import FSDP_ASKED, Record
from .weights import Weights

_LIBRARIES = ("transformers", "accelerate", "peft", "trl", "lightning", "pytorch_lightning", "deepspeed")
_POLL_SECONDS = 0.5


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Imports the compiler at the first call, and no sooner."""
    return _disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))


def watch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Like `patching.wrap`, for a function that compiled code may call."""
    patching.wrap(owner, name, uncompiled(around))


class Session:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.request = exchange, exchange.request()
        self.record, self.store = Record(), Store(exchange.tensors)
        self.weights = Weights(self._met)
        self.at_the_end: list[Callable[[], None]] = []
        self.steps, self.has_optimizer = 0, False
        self._pid, self._is_over = 0, False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Whatever goes wrong here is ours. It must not reach the script, and nothing may pass after it."""
        try:
            self._begin()
            with torch.no_grad():
                yield
        except UnjudgeableError as error:
            self.give_up(str(error))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.give_up(f"recording failed in {place.name} with {type(error).__name__}: {error}")

    def guarded(self, hook: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(hook)
        def run(*args: Any) -> None:
            with self.recording():
                hook(*args)

        return run

    def put(self, local: Local) -> Piece:
        return self.store.put(local, keep=not self.record.no_replay)

    def forgo_replay(self, reason: str) -> None:
        if not self.record.no_replay:
            self.record.no_replay = reason
            self._tell()

    def save(self) -> None:
        with self.recording():
            self.exchange.write(f"rank-{self.record.rank}.pickle", pickle.dumps(self.record))
            self._tell()

    def finish(self) -> NoReturn:
        self._end()
        self._wait()

    def halt(self, message: str) -> NoReturn:
        self._end()
        self.exchange.tell("halt", Halt(message, self.steps))
        self._wait()

    def give_up(self, reason: str) -> NoReturn:
        self.exchange.tell("gap", reason)
        self._wait()

    def _begin(self) -> None:
        if self._pid == os.getpid():
            return
        self._pid, record = os.getpid(), self.record
        if dist.is_available() and dist.is_initialized():
            record.rank, record.size = dist.get_rank(), dist.get_world_size()
        else:
            record.rank, record.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        record.together = {record.rank}
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            record.remarks.add(FSDP_ASKED)
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        record.environment = {"python": platform.python_version(), "torch": str(torch.__version__)}
        record.environment |= {name: str(version) for name, version in versions.items() if version}
        threading.Thread(target=self._wait, daemon=True).start()
        atexit.register(self._end)
        self._tell()

    def _met(self, tensors: dict[str, Local]) -> None:
        """A model's tensors as training begins."""
        self.record.model = " and ".join(map(self.weights.class_name, self.weights.roots))
        elements = sum(map(self.weights.count_elements, self.weights.roots))
        disk = shutil.disk_usage(self.exchange.root).free
        if reason := refusal(elements, 0, self.request, disk):
            self.forgo_replay(reason)
        self.record.start |= {name: self.store.put(local, keep=False) for name, local in tensors.items()}

    def _end(self) -> None:
        if self._pid == os.getpid() and not self._is_over:
            self._is_over = True
            for task in self.at_the_end:
                self.guarded(task)()
            self.save()

    def _tell(self) -> None:
        record, job = self.record, f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        where = sys.executable, [str(entry) for entry in sys.path], os.getcwd()  # noqa: PTH109
        progress = Progress(record.rank, record.size, job, self.steps, self._is_over, *where, record.no_replay)
        self.exchange.tell(f"rank-{record.rank}", progress)

    def _wait(self) -> NoReturn:
        """Until the audit is over, however it ends. No handler of the script's gets to save anything."""
        while not self.exchange.is_closed:
            with contextlib.suppress(BaseException):
                time.sleep(_POLL_SECONDS)
        os._exit(1)
