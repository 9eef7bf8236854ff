"""Parts of a qualification that end badly."""

import os
import time
from pathlib import Path

from shardparity.results.qualification import FaultRecord


class Dying:
    name = "dying"

    def run(self, flags, done):
        os._exit(7)


class Raising:
    name = "raising"

    def run(self, flags, done):
        raise KeyError("lost")


class Stalling:
    """Until the file `go-on` is there."""

    name = "stalling"

    def run(self, flags, done):
        Path("pid").write_text(str(os.getpid()))
        yield FaultRecord(name="slow", dtype="float32", verdict="caught", ratio=50)
        while not Path("go-on").exists():
            time.sleep(0.1)
