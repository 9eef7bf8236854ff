"""A script that outlives the main process, however that ends, and removes what it left. It imports nothing of ours.

Each line of its input is `[is_held, item]`, where an item is a path or the number of a process group.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

_ATTEMPTS = 20


def main() -> None:
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, signal.SIG_IGN)
    held: set[int | str] = set()
    for line in sys.stdin:
        is_held, item = json.loads(line)
        (held.add if is_held else held.discard)(item)
    for group in (item for item in held if isinstance(item, int)):
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    paths = [Path(item) for item in held if isinstance(item, str)]
    # A rank may write once more before it dies.
    for _ in range(_ATTEMPTS):
        for path in paths:
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not (paths := [path for path in paths if path.exists()]):
            break
        time.sleep(0.1)


if __name__ == "__main__":
    main()
