"""Before their first micro-batch, torch's pipeline schedules call each stage on made-up inputs, to learn its shapes."""

import sys
import traceback

_METHODS = ("_prepare_forward_infra", "_prepare_backward_infra")


def is_inferring_shapes() -> bool:
    return any(frame.f_code.co_name in _METHODS for frame, _ in traceback.walk_stack(sys._getframe()))
