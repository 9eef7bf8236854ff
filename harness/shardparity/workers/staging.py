"""Takes collectives on an accelerator's tensors through host memory.

Ranks that share a device must use gloo, which crashes on such tensors in most collectives. This is done under
torch.distributed's own operators, so that DTensor, FSDP and any parallelizer get it.
"""

import inspect
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

COLLECTIVES = (
    "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ allreduce_ allreduce_coalesced_ "
    "alltoall_ alltoall_base_ barrier broadcast_ gather_ recv_ recv_any_source_ reduce_ "
    "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ scatter_ send"
)
# NCCL refuses a view with gaps in these, and a copy would hide that.
_OF_DENSE_TENSORS = {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "send", "recv_", "alltoall_base_"}
_OF_DENSE_TENSORS |= {"_allgather_base_", "_reduce_scatter_base_"}
_c10d: Any = torch._C._distributed_c10d
# torch keeps only their C++ halves.
_awaited: set[Any] = set()


@cache
def stage_through_host(device_type: str, dispatch_key: str = "") -> torch.library.Library:
    """It lasts as long as what is returned, which the cache keeps. Groups must be made after it."""
    if device_type not in (served := torch.distributed.Backend.backend_capability["gloo"]):
        served.append(device_type)
    dispatch_key = dispatch_key or torch._C._dispatch_key_for_device(device_type)
    library = torch.library.Library("c10d", "IMPL")
    for name in COLLECTIVES.split():
        library.impl(name, partial(on_host, name), dispatch_key, allow_override=True)
    return library


def on_host(name: str, *args: Any, **kwargs: Any) -> Any:
    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)

    if name in _OF_DENSE_TENSORS and not all(map(_is_dense, tree_leaves(args))):
        raise ValueError(f"{name.strip('_')} takes no view with gaps on an accelerator; give it a contiguous tensor")
    # A device runs its collectives in order.
    for earlier in [each for each in _awaited if each.has_arrived]:
        earlier.wait()
    copies = tree_map_only(torch.Tensor, to_host, args)
    with torch._C._AutoDispatchBelowAutograd():
        result = getattr(torch.ops.c10d, name)(*copies, **kwargs)
    # Every other operator writes into its first argument alone.
    written = ([], []) if name == "send" else (args[0], copies[0])
    arrival = _Arrival(result[-1] if isinstance(result, tuple) else result, *written)
    if name.startswith(("send", "recv")):
        # The peer may start its own receive before it sends.
        _awaited.add(arrival)
        return arrival.boxed()
    if _is_called_with_async_op():
        # As on a device, the result is there only for a caller that waits.
        arrival.arrive()
        _awaited.add(arrival)
        work = arrival.boxed()
    else:
        arrival.wait()
        work = _finished(args[0]).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _is_dense(leaf: Any) -> bool:
    if not isinstance(leaf, torch.Tensor) or leaf.is_sparse:
        return True
    return leaf.detach().permute(sorted(range(leaf.ndim), key=leaf.stride, reverse=True)).is_contiguous()


def _is_called_with_async_op() -> bool:
    """By a function of torch.distributed. Callers in C++ always ask for that, and cannot keep a Python work alive."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "torch.distributed.distributed_c10d":
        frame = frame.f_back
    return bool(frame and frame.f_locals.get("async_op"))


class _Arrival(_c10d.Work):  # type: ignore[misc]
    """Gloo's work, and then the copy back to the device."""

    def __init__(self, work: Any, originals: Any, copies: Any) -> None:
        super().__init__()
        self._work, self._originals, self.has_arrived = _c10d.Work.unbox(work), originals, False
        self._pairs = list(zip(tree_leaves(originals), tree_leaves(copies), strict=True))
        self._polled: Future[bool] | None = None

    def arrive(self) -> None:
        """On the host. Gloo's work cannot be waited for twice."""
        if not self.has_arrived:
            self._polled.result() if self._polled else self._work.wait()
            self.has_arrived = True

    def wait(self, timeout: Any = None) -> bool:
        self.arrive()
        while self._pairs:
            original, copy = self._pairs.pop()
            # Through `data`, since a collective leaves a tensor's version as it is, and FSDP counts on that.
            original.data.copy_(copy)
        _awaited.discard(self)
        return True

    def is_completed(self) -> bool:
        if not (self.has_arrived or self._polled):
            # Gloo ends a send or a receive only while someone waits for it.
            self._polled = (waiter := ThreadPoolExecutor(1)).submit(self._work.wait)
            waiter.shutdown(wait=False)
        return (self.has_arrived or bool(self._polled and self._polled.done())) and self.wait()

    def get_future(self) -> Any:
        self.wait()
        return _finished(self._originals).get_future()

    def _source_rank(self) -> int:
        return int(self._work._source_rank())


def _finished(value: Any) -> Any:
    """In place of gloo's own work, whose future has the copies on the host."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    return _c10d._create_work_from_future(future)
