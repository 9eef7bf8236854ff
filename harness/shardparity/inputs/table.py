"""Reads a CSV file as spreadsheets and people save it.

pandas, which `datasets` would use, shifts the columns of a row that has more fields than the header, and says nothing.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from shardparity.system.errors import UsageError
from shardparity.system.files import encoding_of_file, require_no_pointer

SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_MOST_IN_A_FIELD = 2**28
_MOST_TITLE_LINES = 10
_NAME = re.compile(r"[\w-]+( [\w-]+){0,2}")


def read_table(path: Path, count: int, wanted: str) -> dict[str, list[str]]:
    """The first rows, by column. `wanted` is the name that a column is looked for by."""
    csv.field_size_limit(_MOST_IN_A_FIELD)
    try:
        with path.open(encoding=encoding_of_file(path), newline="") as file:
            lines = list(islice(file, count))
            first = next((line for line in lines if line.strip(f"{_SEPARATORS} \r\n")), "")
            require_no_pointer(first, str(path))
            separator = _separator(first, "\t" if path.suffix.lower() == ".tsv" else ",")
            _require_no_title(path, lines, first, separator, wanted)
            file.seek(0)
            rows = _rows(path, file, separator)
            header, body = next(rows, []), list(islice(rows, count))
    except UnicodeError:
        raise UsageError(f"{path} is not valid UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    if not body:
        raise UsageError(f"the dataset {path} is empty; give a file with a header and rows")
    # Of two columns with one name, the first counts.
    return {name: [row[header.index(name)] for row in body] for name in header}


def _separator(header: str, of_one_column: str) -> str:
    sniffer = csv.Sniffer()
    # A name may well hold a comma.
    sniffer.preferred = ["\t", ";", ",", "|"]
    try:
        return sniffer.sniff(header, _SEPARATORS).delimiter
    except csv.Error:
        return of_one_column


def _first_rows(lines: list[str], separator: str) -> dict[int, list[str]]:
    """By the number of their last line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, row) for row in reader if "".join(row).strip(f"{_SEPARATORS} "))
    return {number: [cell.strip().casefold() for cell in row] for number, row in islice(rows, _MOST_TITLE_LINES)}


def _require_no_title(path: Path, lines: list[str], header: str, separator: str, wanted: str) -> None:
    """A title would be taken for the header, and the header and other columns for samples."""
    if len(as_read := _first_rows(lines, separator)) < 2:
        return
    (first, names), wanted = next(iter(as_read.items())), wanted.casefold()
    if wanted in names:
        return
    title = f"{path}, line {first}: {header.strip()!r:.40} seems to be a title"
    advice = "delete the lines above the header, or if this is the header, set column"
    fits = sum(map(bool, names)) > 1 and all(len(row) == len(names) for row in as_read.values())
    for each in _SEPARATORS:
        (_, own), *others = _first_rows(lines, each).items()
        if later := next((number for number, row in others if wanted in row), None):
            raise UsageError(f"{title}, since line {later} names the column '{wanted}'; {advice}")
        body = [row for _, row in others[len(others) // 2 :]]
        is_a_table = len(set(map(len, body))) == 1 and any(sum(map(bool, row)) > 1 for row in body)
        # An index may have no name.
        if is_a_table and not fits and not any(own[1:]):
            raise UsageError(f"{title}, since it names fewer columns than the rows have; {advice}")
    if _has_a_later_header(header, list(as_read.values())):
        raise UsageError(f"{title}, since line {list(as_read)[1]} looks like a header; {advice}")


def _has_a_later_header(first_line: str, rows: list[list[str]]) -> bool:
    _, second, *body = rows
    # No title is written as a program's names are.
    if not body or not any(char.isupper() for char in first_line):
        return False
    if len(second) > 1:
        columns = zip(*(row for row in rows[1:] if len(row) == len(second)), strict=True)
        return any(_is_a_name(name) and any(cells) and not holds_words(cells) for name, *cells in columns)
    return _is_a_name(second[0]) and not all(_is_a_name(row[0]) for row in body)


def _is_a_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell)) and not _is_number(cell) and cell not in ("na", "null", "none")


def _rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """The header first, and each row as wide as it."""
    reader, width = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 0
    try:
        for row in (row for row in reader if any(map(str.strip, row))):
            width = width or len(row)
            if any(row[width:]):
                raise csv.Error("it has more fields than the header")
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                raise csv.Error("a quote that was left open has joined several rows")
            yield (row + [""] * width)[:width]
    except csv.Error as error:
        advice = f"put a text with {separator!r} or a quote in it between quotes, and double its own"
        raise UsageError(f"{path}, line {reader.line_num}: {error}; {advice}") from None


def holds_words(cells: list[str]) -> bool:
    return not all(map(_is_number, filter(None, cells)))


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
