"""Takes collectives on an accelerator's tensors through host memory.

Ranks that share a device must use gloo, which crashes on such tensors in most collectives. This is done under
torch.distributed's own operators, so that DTensor, FSDP and any parallelizer get it.
"""

from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

COLLECTIVES = (
    "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ allreduce_ allreduce_coalesced_ "
    "alltoall_ alltoall_base_ barrier broadcast_ gather_ recv_ recv_any_source_ reduce_ "
    "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ scatter_ send"
)
_c10d: Any = torch._C._distributed_c10d
# torch keeps only their C++ halves.
_awaited: set[Any] = set()


@cache
def stage_through_host(dispatch_key: str) -> torch.library.Library:
    """It lasts as long as what is returned, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")
    for name in COLLECTIVES.split():
        library.impl(name, partial(on_host, name), dispatch_key, allow_override=True)
    return library


def on_host(name: str, *args: Any, **kwargs: Any) -> Any:
    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)

    copies = tree_map_only(torch.Tensor, to_host, args)
    with torch._C._AutoDispatchBelowAutograd():
        result = getattr(torch.ops.c10d, name)(*copies, **kwargs)
    if name == "send":
        return result
    # Every operator writes into its first argument alone.
    arrival = _Arrival(result[-1] if isinstance(result, tuple) else result, args[0], copies[0])
    if name.startswith("recv"):
        # The peer may start its own receive before it sends.
        _awaited.add(arrival)
        return arrival.boxed()
    arrival.wait()
    return (args[0], _finished(args[0])) if isinstance(result, tuple) else _finished([])


class _Arrival(_c10d.Work):  # type: ignore[misc]
    """Gloo's work, and then the copy back to the device."""

    def __init__(self, work: Any, originals: Any, copies: Any) -> None:
        super().__init__()
        self._work, self._pairs = (
            _c10d.Work.unbox(work),
            list(zip(tree_leaves(originals), tree_leaves(copies), strict=True)),
        )

    def wait(self, timeout: Any = None) -> bool:
        self._work.wait()
        for original, copy in self._pairs:
            # Through `data`, since a collective leaves a tensor's version as it is, and FSDP counts on that.
            original.data.copy_(copy)
        _awaited.discard(self)
        return True


def _finished(value: Any) -> Any:
    """In place of gloo's own work, which cannot be waited for twice, and whose future has the copies on the host."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    return _c10d._create_work_from_future(future).boxed()
