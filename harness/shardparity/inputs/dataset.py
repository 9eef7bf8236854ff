"""Reads the first rows of one column of a `datasets` source, local or on the hub."""

from itertools import islice
from pathlib import Path
from typing import Any

from shardparity.core.errors import UsageError, one_line, way_out
from shardparity.core.samples import SampleSource

_BUILDERS = {".csv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet", ".txt": "text"}
_FEATURES = {"text": "Value", "image": "Image", "audio": "Audio"}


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
        raise UsageError(f"cannot read the dataset {source.dataset}: {one_line(error, 160)}; check its name") from None


def _open(datasets: Any, source: SampleSource) -> Any:
    path = Path(source.dataset or "")
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix not in _BUILDERS:
            raise UsageError(f"{path} is no kind of dataset file; {way_out(suffix, _BUILDERS)}")
        return datasets.load_dataset(_BUILDERS[suffix], data_files=str(path), streaming=True)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return datasets.load_from_disk(str(path))
    return datasets.load_dataset(source.dataset, source.name, streaming=True)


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
    suitable = [
        name
        for name, feature in features.items()
        if type(feature).__name__ == _FEATURES[kind] and (kind != "text" or "string" in feature.dtype)
    ]
    if not source.column and len(suitable) == 1:
        return suitable[0]
    raise UsageError(f"the dataset {source.dataset} has no column '{wanted}'; set column: {way_out(wanted, columns)}")
