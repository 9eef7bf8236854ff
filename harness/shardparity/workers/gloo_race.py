"""Keeps gathers clear of a race in torch's gloo back end.

Its threads store the name of each finished collective in one string, without a lock. A name of over 15 letters is on
the heap, so two threads can free it twice. ALLGATHER_COALESCED is such a name, and every gather of a DTensor has it.
"""

import warnings
from functools import cache
from typing import Any

import torch


@cache
def avoid() -> torch.library.Library:
    """It lasts as long as what is returned, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("allgather_into_tensor_coalesced_", _gather_one_by_one, "CPU", allow_override=True)
    return library


def _gather_one_by_one(outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any, *rest: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        works = [
            torch.ops.c10d._allgather_base_(whole.view(-1), part.reshape(-1), group, *rest)[1]
            for whole, part in zip(outputs, inputs, strict=True)
        ]
    for work in works[:-1]:
        torch.distributed.Work.unbox(work).wait()
    return works[-1]
