"""What `shardparity qualify` adds to a run file."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel

from shardparity.results.result import Finite, Outcome, Result, Text

BAD_DEVICE = "narrow-products"


class FaultRecord(BaseModel):
    """One planted fault in one dtype."""

    name: str
    dtype: str
    verdict: str
    """caught, missed, excused (missed, but below this dtype's noise), broken or false alarm."""
    ratio: Finite = None
    """The highest that any check gave. None if something other than a ratio caught the fault."""
    is_named_rightly: bool | None = None
    message: Text = ""

    @property
    def is_sound(self) -> bool:
        return self.verdict in ("caught", "excused")


class Extreme(BaseModel):
    ratio: float
    of: Text
    """A case's id, or a fault's name."""


class Margin(BaseModel):
    """A limit belongs above `worst_right` and below `smallest_fault`."""

    dtype: str
    figure: str
    """`ratio` or `device_ratio`."""
    limit: Finite
    worst_right: Extreme | None
    smallest_fault: Extreme | None
    """Among those that the dtype is expected to show, whether they were caught or not."""


class Qualification(BaseModel):
    faults: list[FaultRecord] = []
    margins: list[Margin] = []
    done: list[Text] = []
    """The names of the parts that ran to their end."""
    skipped: dict[Text, Text] = {}
    broken: dict[Text, Text] = {}
    """The parts that could not run, and why."""
    seconds: float = 0


def margins_of(results: Sequence[Result], faults: Sequence[FaultRecord], dtypes: Sequence[str]) -> list[Margin]:
    found = []
    for dtype in dtypes:
        right = [result for result in results if result.dtype == dtype]
        limit = max((result.limit for result in right if result.limit), default=None)
        splits = {result.id: result.ratio for result in right if not _blames_the_device(result)}
        devices = {result.id: result.device_ratio for result in right}
        judged = (fault for fault in faults if fault.dtype == dtype and fault.verdict in ("caught", "missed"))
        planted = {fault.name: fault.ratio for fault in judged}
        bad_device = {BAD_DEVICE: planted.pop(BAD_DEVICE, None)}
        for figure, good, bad in (("ratio", splits, planted), ("device_ratio", devices, bad_device)):
            worst, smallest = _extreme(max, good), _extreme(min, bad)
            found.append(Margin(dtype=dtype, figure=figure, limit=limit, worst_right=worst, smallest_fault=smallest))
    return found


def _blames_the_device(result: Result) -> bool:
    return result.outcome is Outcome.MISMATCH and result.ratio == result.device_ratio


def _extreme(pick: Callable[..., Any], ratios: dict[str, float | None]) -> Extreme | None:
    found = pick(((ratio, name) for name, ratio in ratios.items() if ratio is not None), default=None)
    return Extreme(ratio=found[0], of=found[1]) if found else None
