"""Keeps what a rank has observed after each part of a check, in a file that outlives the rank."""

import contextlib
import dataclasses
import itertools
import pickle
from pathlib import Path

from shardparity.compare.observation import Observation
from shardparity.config.call_kinds import mark_call
from shardparity.inputs.calls import Call
from shardparity.subjects.call_log import CheckHooks
from shardparity.tensors.messages import dumps


class PartKeeper(CheckHooks):
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._file, self._count, self._numbers = Path(folder, str(rank)), 0, itertools.count()
        self._kinds_taken: set[str] = set()
        self._elsewhere: set[str] = set()

    def before_call(self, call: Call | None) -> None:
        words, kinds = (call.words, call.kinds) if call else ("", ())
        new = [kind for kind in kinds if kind not in self._kinds_taken]
        mark_call(self._folder, self._rank, next(self._numbers), words, new or kinds)

    def after_part(self, seen: Observation) -> None:
        new = dict(itertools.islice(seen.values.items(), self._count, None))
        self._count = len(seen.values)
        self._kinds_taken.update(*seen.calls.values())
        # A full disk costs only this fallback.
        with contextlib.suppress(OSError), self._file.open("ab") as file:
            file.write(dumps(dataclasses.replace(seen, values=new, elsewhere=seen.elsewhere - self._elsewhere)))
        self._elsewhere = set(seen.elsewhere)


def kept_parts(folder: Path, references: list[Observation]) -> list[Observation]:
    """For each rank, the parts that all of them finished. The reference's later values are not held against them."""
    ranks = [_read(Path(folder, str(rank))) for rank in range(len(references))]
    count = min(len(reference.parts) for reference in references)
    count = min(count, *map(len, ranks))
    kept = []
    for reference, parts in zip(references, ranks, strict=True) if count else ():
        seen = parts[count - 1]
        seen.values = {name: value for part in parts[:count] for name, value in part.values.items()}
        seen.elsewhere.update(*(part.elsewhere for part in parts[:count]))
        seen.elsewhere |= set(itertools.islice(reference.values, reference.parts[count - 1], None))
        kept.append(seen)
    return kept


def _read(path: Path) -> list[Observation]:
    parts = []
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            parts.append(pickle.load(file))
    return parts
