"""Imported once by the fork server, so that no worker pays for it. It must not touch an accelerator."""

import atexit
import gc
import os
import signal
import sys
import threading
from importlib import import_module

# Ctrl-C is the main process's to handle. Here it would print the traceback of an import.
signal.signal(signal.SIGINT, signal.SIG_IGN)
import_module("shardparity.system.interrupts").allow()
# Imports make little garbage, and looking for it slows them.
gc.disable()
# Libraries ask whether there is a GPU as they load. Asked the usual way, that starts CUDA, which no fork survives.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# Threads that spin while they wait are several times slower wherever the cores are shared.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Faulting a large tensor in by small pages takes longer than its arithmetic.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
import_module("torch").set_num_threads(1)
# torch reads that setting as it first allocates, and a worker gets another environment.
import_module("torch").empty(1)
import_module("shardparity.compat").quieten()
import_module("shardparity.catalog.hub_kernels").guard_fetching()

for _module in (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.generation.utils",
    "shardparity.workers.serving",
    "shardparity.workers.catalog",
    "shardparity.workers.rank",
    "shardparity.workers.reference",
):
    import_module(_module)

# Every save and load needs this table, which takes a third of a second to make.
import_module("shardparity.compat").prepare_for_checkpoints()

import_module("shardparity.workers.source_hooks").loaded_before()

# Its own lock is a semaphore, which a worker that is killed would leave behind with a warning.
import_module("tqdm").tqdm.set_lock(threading.RLock())

# What is loaded so far never dies, so collections need not walk it, nor workers copy its pages.
gc.freeze()
# Building and copying a model makes many thousands of objects that all live.
gc.set_threshold(20_000)
gc.enable()

# The server has nothing to save, and whoever reads the run's output would wait for it to take torch apart.
if "multiprocessing.forkserver" in " ".join(sys.orig_argv):
    atexit.register(os._exit, 0)
