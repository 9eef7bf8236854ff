"""The lines of the user's code that no rank of any case reached."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from shardparity.results.result import Unreached, unreached_by_all


def describe(cases: Iterable[Unreached | None]) -> Iterator[str]:
    measured = [each for each in cases if each is not None]
    files = unreached_by_all(measured)
    if measured and not files:
        yield "cover: no code of your own ran"
    for file, functions in sorted(files.items()):
        yield from _of_a_file(file, functions)


def _of_a_file(file: str, functions: Mapping[str, list[int]]) -> Iterator[str]:
    if not functions:
        yield f"cover: every line of {file} was reached"
    for name, lines in functions.items():
        if lines[0]:
            yield f"cover: no call reached {file}:{_ranges(lines)}, in {name}"
    if never := [name for name, lines in functions.items() if not lines[0]]:
        yield f"cover: in {file}, no rank called {', '.join(never)}"


def _ranges(lines: list[int]) -> str:
    runs = ([line for _, line in run] for _, run in groupby(enumerate(lines), lambda each: each[1] - each[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
