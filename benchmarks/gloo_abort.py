"""The race in torch's gloo back end, with torch alone: python benchmarks/gloo_abort.py [coalesced|plain|one-thread]

`coalesced`, which is what a DTensor's gather calls, aborts. The others show what the race needs.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

SECONDS, AT_ONCE = 20, 200


def main(way: str) -> None:
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._threads = 1 if way == "one-thread" else 2
    gloo, part = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options), torch.ones(1)
    group, kind = dist.ProcessGroup(dist.HashStore(), 0, 1), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(part.device, kind, gloo)
    count, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        if way == "plain":
            works = [group._allgather_base(torch.empty(1), part) for _ in range(AT_ONCE)]
        else:
            works = [group.allgather_into_tensor_coalesced([torch.empty(1)], [part]) for _ in range(AT_ONCE)]
        for work in works:
            work.wait()
        count += AT_ONCE
        print(f"\r{count} gathers", end="", flush=True)
    print(", and no abort", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "coalesced")
