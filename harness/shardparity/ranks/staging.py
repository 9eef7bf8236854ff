"""Takes collectives on an accelerator's tensors through host memory.

Ranks that share a device must use gloo, which crashes on such tensors in most collectives. This is done under
torch.distributed's own operators, so that DTensor, FSDP and any parallelizer get it.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

_COLLECTIVES = (
    "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ allreduce_ allreduce_coalesced_ "
    "alltoall_ alltoall_base_ barrier broadcast_ gather_ recv_ recv_any_source_ reduce_ "
    "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ scatter_ send"
)


@cache
def stage_through_host(dispatch_key: str) -> torch.library.Library:
    """It lasts as long as what is returned, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")
    for name in _COLLECTIVES.split():
        library.impl(name, partial(_on_host, name), dispatch_key, allow_override=True)
    return library


def _on_host(name: str, *args: Any, **kwargs: Any) -> Any:
    originals = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    copies = {id(each): each.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for each in originals}
    with torch._C._AutoDispatchBelowAutograd():
        result = getattr(torch.ops.c10d, name)(
            *tree_map_only(torch.Tensor, lambda each: copies[id(each)], args), **kwargs
        )
    if name == "send":
        return result
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for original in originals:
        # Through `data`, since a collective leaves a tensor's version as it is, and FSDP counts on that.
        original.data.copy_(copies[id(original)])
    if not isinstance(result, tuple):
        return _finished([])
    back = {id(copies[id(each)]): each for each in originals}
    outputs = tree_map_only(torch.Tensor, lambda each: back[id(each)], result[0])
    return outputs, _finished(outputs)


def _finished(value: Any) -> Any:
    """In place of gloo's own work, which cannot be waited for twice, and whose future has the copies on the host."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()
