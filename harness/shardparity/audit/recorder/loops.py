"""Reads from the stack whether a script can come back to the loader that it is reading."""

import dis
import functools
import inspect
import sys
import traceback
from types import CodeType

_PASSING_THROUGH = ("torch", "tqdm", "rich", "accelerate", str(__package__).partition(".")[0])


def is_in_the_only_loop() -> bool:
    """Whether a `for` statement asks for this batch, and no other loop lies around it."""
    places = _places()
    if not places or dis.opname[places[0][0].co_code[places[0][1]]] != "FOR_ITER":
        return False
    # itertools.cycle loops without a frame.
    return sum(_count_loops(*place) + ("cycle" in place[0].co_names) for place in places) == 1


def is_in_a_loop() -> bool:
    """The loop that draws from a generator does not run that generator's code again."""
    places = _places()
    return sum(_count_loops(*place) for place in places) > any(
        code.co_flags & inspect.CO_GENERATOR for code, _ in places
    )


def _places() -> list[tuple[CodeType, int]]:
    """Innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (each for each in frames if str(each.f_globals.get("__name__")).partition(".")[0] not in _PASSING_THROUGH)
    return [(frame.f_code, frame.f_lasti) for frame in own]


@functools.cache
def _count_loops(code: CodeType, offset: int) -> int:
    jumps = (each for each in dis.get_instructions(code) if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    # From Python 3.12, an exception's handler lies at the end of the code, and jumps back without looping.
    return len(
        {each.argval for each in jumps if each.argval <= offset <= each.offset and "NO_INTERRUPT" not in each.opname}
    )
