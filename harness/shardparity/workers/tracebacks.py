"""An exception's traceback, as its owner needs it."""

from pathlib import Path
from traceback import FrameSummary, TracebackException

from shardparity.results.sources import OWN_PACKAGE

# These are subjects, whose frames are wanted as a user's are.
_UNDER_TEST = tuple(OWN_PACKAGE / folder for folder in ("parallelizers/builtin", "parallelizers/adapters", "selftest"))


def without_the_harness(error: BaseException) -> str:
    """The frame that raised stays, whoever's it is. So do all, if none is anyone else's: the fault is then ours."""
    links = [TracebackException.from_exception(error)]
    while earlier := links[-1].__cause__ or links[-1].__context__:
        links.append(earlier)
    if any(_is_wanted(frame) for link in links for frame in link.stack):
        for link in links:
            link.stack[:-1] = filter(_is_wanted, link.stack[:-1])
    return "".join(links[0].format())


def _is_wanted(frame: FrameSummary) -> bool:
    file = Path(frame.filename)
    is_the_harness = file.is_relative_to(OWN_PACKAGE) and not any(map(file.is_relative_to, _UNDER_TEST))
    return not (is_the_harness or frame.name.endswith("_call_impl"))
