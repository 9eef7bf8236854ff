"""What a run takes from an earlier one: the results to go on from, or the failures to run again."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from shardparity.cases.case import Case
from shardparity.cases.sharding import Share
from shardparity.config.settings import Settings
from shardparity.results.expectations import Expectations
from shardparity.results.merging import first_difference
from shardparity.results.run_file import FOLDER, Run
from shardparity.results.sources import UNKNOWN, Sources
from shardparity.system.errors import UsageError, some_of

_START_AGAIN = "or drop --resume to start again"
_NOT_DECIDING = {"out", "resume", "diagnosis", "repro", "traces", "memory", "rank_memory", "timeout", "failed_in"}
_NOT_DECIDING |= {"shard", "durations"}


class Opening(BaseModel):
    """What a run knows before its first case."""

    environment: dict[str, Any]
    digest: str
    shard: Share | None = None
    kept: frozenset[str] = frozenset()
    """The ids of the results that it takes over."""
    remark: str = ""
    """Why it takes over none."""


def open_run(settings: Settings) -> Run:
    """A new one, or with `resume` the one to go on with, if there is one."""
    path = (Path(settings.out).expanduser() if settings.out else _newest(FOLDER)) if settings.resume else None
    earlier = Run.read(path) if path and path.is_file() and path.stat().st_size else None
    run = Run.start(settings.out)
    if settings.failed_in and run.path.resolve() == _named(settings.failed_in).resolve():
        raise UsageError(f"{run.path} would lose its passes to a run of its failures alone; choose another --out")
    return earlier or run


def replaced_file(path: Path, number: int = 1) -> Path:
    """Where the results of an earlier run wait, until the one at `path` is complete."""
    return path.with_name(f"{path.name}.replaced{f'.{number}' * (number > 1)}")


def replaced_files(path: Path) -> list[Path]:
    """Oldest first."""
    return list(takewhile(Path.is_file, (replaced_file(path, number) for number in count(1))))


def durations_in(name: str) -> dict[str, float]:
    """The file may be this run's own `--out`."""
    path = Path(name).expanduser()
    run = Run.read(path)
    run = Run.read(replaced_file(path)) if not run.results and replaced_file(path).is_file() else run
    return {result.id: result.seconds for result in run.results}


def digest_of(settings: Settings, expectations: Expectations) -> str:
    deciding = settings.model_dump(mode="json", exclude=_NOT_DECIDING)
    deciding |= {"expectations": [each.model_dump(mode="json") for each in expectations.entries]}
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()


def require_cases(run: Run, cases: Sequence[Case]) -> None:
    if not {result.id for result in run.results} <= {case.id for case in cases}:
        raise UsageError(f"{run.path} is of a run with other cases; go back to those, {_START_AGAIN}")


def resumed(run: Run, opening: Opening, sources: Sources) -> Opening:
    """Keeps the earlier run's results if all that they rest on is known to be unchanged. Another run is refused."""
    if not run.results:
        return opening
    if run.digest is None or run.sources is None:
        why = "it does not record the code that they came from"
    elif run.digest != opening.digest:
        raise UsageError(f"{run.path} is of a run with other settings; go back to those, {_START_AGAIN}")
    else:
        _require_same_environment(run, opening.environment)
        changed = sources.changed_since(run.sources)
        is_sure = any(run.sources.get(name) != UNKNOWN for name in changed)
        why = f"{some_of(changed)} {'changed' if is_sure else 'may have changed'} after it began" if changed else ""
    if why:
        remark = f"not resuming {run.path}: its {len(run.results)} results are run again, since {why}"
        return opening.model_copy(update={"remark": remark})
    return opening.model_copy(update={"kept": frozenset(result.id for result in run.results)})


def _require_same_environment(run: Run, environment: Mapping[str, Any]) -> None:
    if key := first_difference(run.environment, environment):
        then, now = run.environment.get(key), environment.get(key)
        raise UsageError(f"{run.path} has the {key} {then}, and this run {now}; go back to that, {_START_AGAIN}")


def failed_cases(cases: Sequence[Case], name: str) -> tuple[list[Case], str]:
    """Those that were unexpected in a run file, or in a folder's newest, and a line that says so."""
    run = Run.read(_named(name))
    failed = {result.id for result in run.results if not result.expected}
    if not failed:
        raise UsageError(f"nothing failed in {run.path}; drop --failed-in")
    if others := sorted(failed - {case.id for case in cases}):
        raise UsageError(
            f"{some_of(others)} failed in {run.path}, but not as a case of this call; give the options it had"
        )
    line = f"only the {len(failed)} of {len(cases)} cases that failed in {run.path}"
    return [case for case in cases if case.id in failed], line + ", which was cut short" * (not run.complete)


def _named(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_dir():
        return path
    if not (newest := _newest(path)):
        raise UsageError(f"{path} has no run-*.json; name the run file")
    return newest


def _newest(folder: Path) -> Path | None:
    return max(folder.glob("run-*.json"), key=lambda path: path.stat().st_mtime, default=None)
