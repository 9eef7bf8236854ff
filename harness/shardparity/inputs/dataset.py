"""Reads the first rows of one column of a `datasets` source, local or on the hub."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

from shardparity.core.errors import UsageError, one_line, way_out
from shardparity.core.files import encoding_of
from shardparity.core.samples import SampleSource

_BUILDERS = {".csv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet", ".txt": "text"}
_FEATURES = {"text": "Value", "image": "Image", "audio": "Audio"}
_HEADER_BYTES = 2**16


def read_column(source: SampleSource, kind: str, count: int) -> list[Any]:
    """Texts as strings, and images and audio undecoded, since `datasets` would need torchcodec for audio."""
    try:
        import datasets
    except ImportError:
        raise UsageError("a dataset source needs the datasets package; run: pip install datasets") from None
    datasets.disable_progress_bars()
    try:
        split = _choose_split(_open(datasets, source), source)
        # Arrow rows come as they are stored, with no decoding of any column.
        tables = list(islice(split.with_format("arrow").iter(batch_size=1), count))
        column = _choose_column(source, kind, split.features or {}, tables[0].column_names if tables else [])
        return [table[column][0].as_py() for table in tables]
    except UsageError:
        raise
    except Exception as error:
        advice = "correct the file" if Path(source.dataset or "").is_file() else "check its name"
        raise UsageError(f"cannot read the dataset {source.dataset}: {one_line(error, 160)}; {advice}") from None


def _open(datasets: Any, source: SampleSource) -> Any:
    path = Path(source.dataset or "")
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix not in _BUILDERS:
            raise UsageError(f"{path} is no kind of dataset file; {way_out(suffix, _BUILDERS)}")
        builder = _BUILDERS[suffix]
        return datasets.load_dataset(builder, data_files=str(path), streaming=True, **_as_saved(path, builder))
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return datasets.load_from_disk(str(path))
    return datasets.load_dataset(source.dataset, source.name, streaming=True)


def _as_saved(path: Path, builder: str) -> dict[str, Any]:
    """The builder's options for a file of text, from its beginning."""
    if builder == "parquet":
        return {}
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    if not start:
        raise UsageError(f"the dataset {path} is empty; give a file with rows")
    options: dict[str, Any] = {"encoding": encoding_of(start)}
    if builder == "csv":
        header = re.split("[\r\n]", start.decode(options["encoding"], "replace"))[0]
        # A text that reads "NA" or "null" is a text.
        options |= {"sep": max(",;\t", key=header.count), "skipinitialspace": True, "keep_default_na": False}
    return options


def _choose_split(loaded: Any, source: SampleSource) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    name = source.split or next(iter(loaded))
    if name not in loaded:
        raise UsageError(f"the dataset {source.dataset} has no split '{name}'; {way_out(name, map(str, loaded))}")
    return loaded[name]


def _choose_column(source: SampleSource, kind: str, features: dict[str, Any], columns: list[str]) -> str:
    if not columns:
        raise UsageError(f"the dataset {source.dataset} has no rows; choose another split")
    wanted = source.column or kind
    if wanted in columns:
        return wanted
    if len(alike := [name for name in columns if name.strip().casefold() == wanted.casefold()]) == 1:
        return alike[0]
    suitable = [
        name
        for name, feature in features.items()
        if type(feature).__name__ == _FEATURES[kind] and (kind != "text" or "string" in feature.dtype)
    ]
    if not source.column and len(suitable) == 1:
        return suitable[0]
    raise UsageError(f"the dataset {source.dataset} has no column '{wanted}'; set column: {way_out(wanted, columns)}")
