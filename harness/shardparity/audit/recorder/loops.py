"""Reads from the stack whether a script can come back to the loader that it is reading."""

import dis
import functools
import traceback
from types import CodeType

_PASSING_THROUGH = ("torch", "tqdm", "rich", "accelerate", str(__package__).partition(".")[0])


def is_in_the_only_loop() -> bool:
    """Whether a `for` statement asks for this batch, and no other loop lies around it."""
    places = [
        (frame.f_code, frame.f_lasti)
        for frame, _ in traceback.walk_stack(None)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PASSING_THROUGH
    ]
    if not places or dis.opname[places[0][0].co_code[places[0][1]]] != "FOR_ITER":
        return False
    # itertools.cycle loops without a frame.
    return sum(_count_loops(*place) + ("cycle" in place[0].co_names) for place in places) == 1


@functools.cache
def _count_loops(code: CodeType, offset: int) -> int:
    jumps = (each for each in dis.get_instructions(code) if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    # From Python 3.12, an exception's handler lies at the end of the code, and jumps back without looping.
    return len(
        {each.argval for each in jumps if each.argval <= offset <= each.offset and "NO_INTERRUPT" not in each.opname}
    )
