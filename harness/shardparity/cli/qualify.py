"""`shardparity qualify`: the first run on a new machine."""

import os
import time
from typing import Annotated, Any

from pydantic import Field

from shardparity.cli.app import app, console, taking
from shardparity.cli.doctor import TRIAL, examine
from shardparity.config.base import FLAGS, Integer, Number, Section
from shardparity.config.flags import Flag, common_flags, given
from shardparity.config.settings import Settings
from shardparity.processes.launch import Launch
from shardparity.qualify.collecting import collect, parts_left
from shardparity.qualify.parts import DEFAULT_CHECKPOINT, all_parts
from shardparity.qualify.summary import conclude
from shardparity.reporting.text import escape_terminal
from shardparity.results.qualification import Qualification
from shardparity.results.recording import recorded
from shardparity.run.session import Session
from shardparity.system.errors import UsageError
from shardparity.system.memory import GIB, free_memory

# What one part takes while it runs: mostly a reference process and two ranks, each with a context on the device.
_CORES, _HOST_BYTES, _DEVICE_BYTES = 2, 8 * GIB, 5 * GIB
_MOST_JOBS = 12
_SECONDS_TO_END = 15


class _Own(Section):
    checkpoint: Annotated[str, Field(min_length=1)] | None = None
    minutes: Number = Field(10, gt=0, le=10**6)
    jobs: Annotated[Integer, Field(ge=1, le=256)] | None = None


@app.command()
@taking(
    Flag("checkpoint", "MODEL", f"A hub id or a folder. The default is {DEFAULT_CHECKPOINT}."),
    Flag("minutes", "N", "Stop by then, and save. The default is 10."),
    Flag("jobs", "N", "Parts at a time. By default, what cores and memory allow."),
    *common_flags("device", "hardware", "seed", "out", "resume"),
)
def qualify(**flags: Any) -> int:
    """Qualify a machine: doctor, the quick profile and the selftest in each dtype, and one real checkpoint.

    It reads no config file, so every machine runs the same. doctor always runs to its end, and the other parts then run
    side by side. By default, each gets two cores, 8 GiB of memory and 5 GiB on the device. Faults that hang are planted
    in float32 alone. The checkpoint gets forward and gradients at --tp 2.

    The exit status is 0 if every part ended, right splits passed and faults were caught.
    """
    began, flags = time.monotonic(), given(flags)
    own = _Own.parse({name: flags.pop(name) for name in _Own.model_fields if name in flags}, FLAGS)
    settings = Settings.parse(TRIAL | flags, FLAGS)
    if Launch.from_environment():
        raise UsageError("qualify starts its own ranks; run it once on each machine, without a launcher")
    parts = all_parts(own.checkpoint)
    with recorded(settings) as recording:
        if recording.run.results and not recording.run.qualification:
            raise UsageError(f"{recording.run.path} is not of qualify; name another --out, or drop --resume")
        with Session(settings) as session:
            recording.begin(opening := session.opening(recording.run))
            if opening.remark:
                print(escape_terminal(opening.remark), flush=True)
            run = recording.run
            run.qualification, run.sources = run.qualification or Qualification(), session.sources
            lanes = own.jobs or _fitting_jobs(session)
            if not examine(session):
                run.qualification.broken["doctor"] = "a collective or a tiny model's split failed; see above"
                return conclude(console(), run, parts_left(run.qualification, parts))
        print(f"running {len(parts)} parts, {lanes} at a time", flush=True)
        run.qualification.seconds += time.monotonic() - began
        shared = {name: value for name, value in flags.items() if name not in ("out", "resume")}
        try:
            collect(console(), run, parts, shared, lanes, began + own.minutes * 60 - _SECONDS_TO_END)
        finally:
            status = conclude(console(), run, parts_left(run.qualification, parts))
    return status


def _fitting_jobs(session: Session) -> int:
    room = [len(os.sched_getaffinity(0)) // _CORES, free_memory() // _HOST_BYTES, _MOST_JOBS]
    if (free := session.catalog.free_device_bytes(session.settings.device)) is not None:
        room.append(int(free // _DEVICE_BYTES))
    return max(1, min(room))
