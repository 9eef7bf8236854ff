"""Tries again, after pauses that double."""

import time
from collections.abc import Iterator


def attempts(retries: int, first_pause: float) -> Iterator[int]:
    for attempt in range(retries + 1):
        time.sleep(first_pause * (2**attempt - 1))
        yield attempt
