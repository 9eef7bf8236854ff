"""Reads a CSV file as spreadsheets and people save it.

pandas, which `datasets` would use, shifts the columns of a row that has more fields than the header, and says nothing.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from shardparity.core.errors import UsageError
from shardparity.core.files import encoding_of_file

SUFFIXES = (".csv", ".tsv")
_MAX_LINE = 2**20
_QUOTED = re.compile(r'"[^"]*"')
_EXCELS_HINT = re.compile(r"sep=([,;\t|])\s*", re.IGNORECASE)


def read_table(path: Path, count: int) -> dict[str, list[str]]:
    """The first rows, by column."""
    try:
        with path.open(encoding=encoding_of_file(path), newline="") as file:
            rows = _rows(path, iter(lambda: file.readline(_MAX_LINE), ""))
            header, body = next(rows, []), list(islice(rows, count))
    except UnicodeError:
        raise UsageError(f"{path} is not valid UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    if not body:
        raise UsageError(f"the dataset {path} is empty; give a file with a header and rows")
    # Of two columns with one name, the first counts.
    return {name: [row[header.index(name)] for row in body] for name in header}


def _rows(path: Path, lines: Iterator[str]) -> Iterator[list[str]]:
    """The header first, and each row as wide as it."""
    skipped, first = next(((number, line) for number, line in enumerate(lines) if line.strip()), (0, ""))
    if hint := _EXCELS_HINT.fullmatch(first):
        skipped, separator = skipped + 1, hint[1]
    else:
        # With one column, only the suffix tells.
        usual = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
        lines, separator = chain([first], lines), max(usual, key=_QUOTED.sub("", first).count)
    reader, width = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 0
    try:
        for row in filter(any, reader):
            width = width or len(row)
            if any(row[width:]):
                raise csv.Error("it has more fields than the header")
            yield (row + [""] * width)[:width]
    except csv.Error as error:
        advice = f"put a text with {separator!r} or a quote in it between quotes, and double its own"
        raise UsageError(f"{path}, line {skipped + reader.line_num}: {error}; {advice}") from None


def holds_words(cells: list[str]) -> bool:
    return not all(map(_is_number, filter(None, cells)))


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
