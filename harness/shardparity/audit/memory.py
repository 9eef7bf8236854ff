"""Whether a replay will fit."""

import math

from .exchange import Request

_GIB = 2**30
# Weights and gradients in float64, then in the script's dtype, and the recorded ones beside them.
_BYTES_A_WEIGHT = 32
# Weights, and gradients before and after clipping, for each step.
_STORED_A_WEIGHT = 12


def refusal(weights: int, activation_bytes: int, request: Request, disk: float = math.inf) -> str:
    """Why there can be no replay, if there cannot."""
    memory, stored = weights * _BYTES_A_WEIGHT + activation_bytes, weights * _STORED_A_WEIGHT * request.steps
    if memory > request.memory:
        sizes = f"{memory / _GIB:.3g} GiB of memory, and {request.memory / _GIB:.3g} GiB are allowed"
        return f"the replay needs about {sizes}; audit a model of fewer layers, or raise --memory"
    if stored > disk:
        sizes = f"{stored / _GIB:.3g} GiB of disk, and {disk / _GIB:.3g} GiB are free"
        return f"the replay needs about {sizes}; name a roomier --folder, or lower --steps"
    return ""
