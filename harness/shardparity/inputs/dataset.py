"""Reads the first rows of one column of a `datasets` source, local or on the hub."""

import glob
from itertools import islice
from pathlib import Path
from typing import Any

from shardparity.config.samples import SampleSource
from shardparity.inputs import table
from shardparity.system.errors import UsageError, one_line, suggestion
from shardparity.system.files import encoding_of_file

_BUILDERS = {".json": "json", ".jsonl": "json", ".parquet": "parquet", ".txt": "text"}
TABLE_SUFFIXES = {*table.SUFFIXES, *_BUILDERS} - {".txt"}
_FEATURES = {"text": "Value", "image": "Image", "audio": "Audio"}


def read_column(source: SampleSource, kind: str, count: int) -> list[Any]:
    """Texts as strings, and images and audio undecoded, since `datasets` would need torchcodec for audio."""
    path = Path(source.dataset or "")
    if path.is_file() and path.suffix.lower() in table.SUFFIXES:
        return _read_table_column(path, source, kind, count)
    try:
        import datasets
    except ImportError:
        raise UsageError("a dataset source needs the datasets package; run: pip install datasets") from None
    datasets.disable_progress_bars()
    try:
        split = _choose_split(_open(datasets, source), source)
        # Arrow rows come as they are stored, with no decoding of any column.
        rows = list(islice(split.with_format("arrow").iter(batch_size=1), count))
        column = _choose_column(source, kind, rows[0].column_names if rows else [], _suitable(kind, split.features))
        return [row[column][0].as_py() for row in rows]
    except UsageError:
        raise
    except Exception as error:
        advice = "correct the file" if path.is_file() else "check its name"
        advice = "save the file as UTF-8" if isinstance(error, UnicodeError) else advice
        raise UsageError(f"cannot read the dataset {source.dataset}: {one_line(error, 160)}; {advice}") from None


def _read_table_column(path: Path, source: SampleSource, kind: str, count: int) -> list[str]:
    # A file is the one split that `datasets` would make of it.
    columns = _choose_split({"train": table.read_table(path, count, source.column or kind)}, source)
    suitable = [name for name, cells in columns.items() if kind == "text" and table.holds_words(cells)]
    cells: list[str] = columns[_choose_column(source, kind, list(columns), suitable)]
    return cells


def _open(datasets: Any, source: SampleSource) -> Any:
    path = Path(source.dataset or "")
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix not in _BUILDERS:
            raise UsageError(f"{path} is no kind of dataset file; {suggestion(suffix, [*table.SUFFIXES, *_BUILDERS])}")
        builder = _BUILDERS[suffix]
        pattern = glob.escape(str(path.absolute()))
        return datasets.load_dataset(builder, data_files=pattern, streaming=True, **_as_saved(path, builder))
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return datasets.load_from_disk(str(path))
    return datasets.load_dataset(source.dataset, source.name, streaming=True)


def _as_saved(path: Path, builder: str) -> dict[str, Any]:
    """The builder's options for a file of text, from its beginning."""
    if builder == "parquet":
        return {}
    if not path.stat().st_size:
        raise UsageError(f"the dataset {path} is empty; give a file with rows")
    return {"encoding": encoding_of_file(path)}


def _choose_split(loaded: Any, source: SampleSource) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    name = source.split or next(iter(loaded))
    if name not in loaded:
        raise UsageError(f"the dataset {source.dataset} has no split '{name}'; {suggestion(name, map(str, loaded))}")
    return loaded[name]


def _suitable(kind: str, features: dict[str, Any] | None) -> list[str]:
    fitting = {name: each for name, each in (features or {}).items() if type(each).__name__ == _FEATURES[kind]}
    return [name for name, feature in fitting.items() if kind != "text" or "string" in feature.dtype]


def _choose_column(source: SampleSource, kind: str, columns: list[str], suitable: list[str]) -> str:
    if not columns:
        raise UsageError(f"the dataset {source.dataset} has no rows; choose another split")
    wanted = source.column or kind
    if wanted in columns:
        return wanted
    if len(alike := [name for name in columns if name.strip().casefold() == wanted.casefold()]) == 1:
        return alike[0]
    if not source.column and len(suitable) == 1:
        return suitable[0]
    raise UsageError(
        f"the dataset {source.dataset} has no column '{wanted}'; set column: {suggestion(wanted, columns)}"
    )
