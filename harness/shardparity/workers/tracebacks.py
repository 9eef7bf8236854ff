"""An exception's traceback, as its owner needs it."""

import traceback
from pathlib import Path

from shardparity.results.sources import OWN_PACKAGE

# These are subjects, whose frames are wanted as a user's are.
_UNDER_TEST = tuple(OWN_PACKAGE / folder for folder in ("parallelizers/builtin", "parallelizers/adapters", "selftest"))


def without_the_harness(error: BaseException) -> str:
    """The frame that raised stays, whoever's it is."""
    outermost = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = outermost
    while link:
        frames = (frame for frame in link.stack[:-1] if not frame.name.endswith("_call_impl"))
        kept = [frame for frame in frames if not _is_the_harness(Path(frame.filename))]
        # With nothing of anyone else's in it, the fault is ours, and the frames are needed to find it.
        if kept or (link.stack and not _is_the_harness(Path(link.stack[-1].filename))):
            link.stack[:-1] = kept
        link = link.__cause__ or link.__context__
    return "".join(outermost.format())


def _is_the_harness(file: Path) -> bool:
    return file.is_relative_to(OWN_PACKAGE) and not any(map(file.is_relative_to, _UNDER_TEST))
