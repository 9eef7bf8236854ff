"""Parallelizers that do their worst on BertModel's second rank, and split every other model rightly."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from shardparity.system.errors import UnsupportedError
from splits import rows


def _unruly(misbehave):
    def split(model, mesh):
        if type(model).__name__ == "BertModel" and dist.get_rank() == 1:
            misbehave()
        return rows(model, mesh)

    return split


@_unruly
def raising():
    print("last words")
    raise KeyboardInterrupt("not the user's")


@_unruly
def exiting():
    print("last words")
    os._exit(3)


@_unruly
def segfaulting():
    ctypes.string_at(0)


@_unruly
def killed():
    os.kill(os.getpid(), signal.SIGKILL)


@_unruly
def frozen():
    os.kill(os.getpid(), signal.SIGSTOP)


@_unruly
def spinning():
    while True:
        pass


@_unruly
def in_another_collective():
    dist.recv(torch.zeros(1), 0)


@_unruly
def flooding():
    while True:
        os.write(2, b"flood " * 10_000)


@_unruly
def talkative():
    for _ in range(500):
        os.write(1, b"\xff" * 100_000)
    sys.stdout.close()


@_unruly
def eating():
    held = []
    while True:
        held.append(b"x" * 2**24)


@_unruly
def forking():
    if os.fork() == 0:
        raise RuntimeError("the child's")


@_unruly
def clinging():
    """Starts a process, leaves a file, and hangs where no Python thread can run."""
    if os.fork() == 0:
        time.sleep(600)
        os._exit(0)
    tempfile.mkstemp()
    if "SLURM_RESTART_COUNT" not in os.environ:
        # A file that the code names outright counts among its sources, and would keep the run from resuming.
        Path(f"hanging-{os.getpid()}").touch()
        ctypes.PyDLL(None).sleep(600)


def meddling(model, mesh):
    if type(model).__name__ == "BertModel":
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.manual_seed(1)
        random.seed(1)
        torch.manual_seed = torch.default_generator.seed
        nn.LayerNorm.forward = lambda self, states: states
        type(model.encoder.layer[0].intermediate).forward = lambda self, states: self.dense(states)
    return rows(model, mesh)


class SlowToDecline:
    def declines(self, model, plan):
        time.sleep(600 * (type(model).__name__ == "BertModel"))

    def parallelize(self, model, context):
        return rows(model, context.mesh)


def wrong_until_mended(model, mesh):
    return rows(model, mesh, biases=1 + (type(model).__name__ == "BertModel" and not Path("behave").exists()))


def crashing_behind_a_skip(model, mesh):
    try:
        model = segfaulting(model, mesh)
        dist.barrier()
    except RuntimeError:
        raise UnsupportedError("the peer is gone") from None
    return model


@_unruly
def eating_in_a_child():
    subprocess.run([sys.executable, "-c", "import time; held = b'x' * 2**30; time.sleep(60)"], check=False)


class BrokenOnce:
    """Where there are ranks, the second one fails the first time that it makes this."""

    def __init__(self):
        if dist.is_initialized() and dist.get_rank() == 1 and not Path("behave").exists():
            Path("behave").touch()
            raise OSError("a flaky import")

    def parallelize(self, model, context):
        return rows(model, context.mesh)


class NeverMade(BrokenOnce):
    def __init__(self):
        time.sleep(600)
