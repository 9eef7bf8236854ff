"""Named tensors on disk, by torch.distributed.checkpoint, as one safetensors file a rank.

Its default files cost a `torch.save` for each tensor, and are pickles.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
from torch.distributed.checkpoint.planner import SavePlan
from torch.futures import Future

from shardparity.parallelizers.training.shard_plans import ALL, LoadPlanner, SavePlanner, Tensors
from shardparity.tensors.weights import local

_FILE = re.compile(r"rank-\d+-of-(\d+)\.safetensors")


class DamageError(Exception):
    """Its text says what is wrong with the files."""


def write(tensors: Tensors, folder: Path, save_id: str, group: Any, in_background: bool) -> Any:
    """Collective, unless `group` is None. In the background, it returns a future."""
    save: Any = state_dict_saver.async_save if in_background else state_dict_saver.save
    how = {"storage_writer": _Writer(folder, save_id), "planner": SavePlanner()}
    with _quiet_about_one_process():
        future = save({ALL: tensors}, **how, process_group=group, no_dist=group is None)
    return future if in_background else None


class Stored:
    """Each rank reads what it needs by itself."""

    def __init__(self, folder: Path, save_id: str | None) -> None:
        _require_every_file(folder, save_id)
        self._reader = _Reader(str(folder))
        self.entries: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        """By name, each tensor's `size` and `properties.dtype`."""
        for name, entry in self.entries.items():
            # torch would leave a gap as it finds it.
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) < math.prod(entry.size):
                raise DamageError(f"a part of {name} is missing")

    def fill(self, tensors: Tensors) -> None:
        with _quiet_about_one_process():
            state_dict_loader.load({ALL: tensors}, storage_reader=self._reader, planner=LoadPlanner(), no_dist=True)


def _file_name(rank: int, ranks: int) -> str:
    return f"rank-{rank}-of-{ranks}.safetensors"


def _require_every_file(folder: Path, save_id: str | None) -> None:
    ranks = {path.name: int(match[1]) for path in folder.iterdir() if (match := _FILE.fullmatch(path.name))}
    if not ranks:
        raise DamageError("it has no files of shards")
    for name in sorted(ranks):
        try:
            with safe_open(folder / name, "pt") as file:
                found = (file.metadata() or {}).get("save_id")
        except SafetensorError as error:
            raise DamageError(f"{name} cannot be read: {error}") from None
        if found != save_id:
            raise DamageError(f"{name} is from another save")
    count = max(ranks.values())
    if missing := next((name for rank in range(count) if (name := _file_name(rank, count)) not in ranks), None):
        raise DamageError(f"{missing} is missing")


class _Writer(FileSystemWriter):
    """In the layout that torch's HuggingFaceStorageReader reads. Its own writer fails on tied or strided tensors."""

    def __init__(self, folder: Path, save_id: str) -> None:
        super().__init__(folder)
        self._marks = {"format": "pt", "save_id": save_id}

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [dataclasses.replace(plan, storage_data=_file_name(rank, len(plans))) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: Any) -> Future[list[Any]]:
        places = {name: {"saved_offsets": offsets} for name, (offsets, _) in plan.planner_data.items()}
        tensors = _apart({name: local(planner.state_dict[name]) for name in places})
        path = Path(self.path, plan.storage_data)
        save_file(tensors, path, self._marks | {"DCP_SHARDING_INFO": json.dumps(places)})
        with path.open("rb") as file:
            os.fsync(file.fileno())
        done: Future[list[Any]] = Future()
        done.set_result([])
        return done

    def finish(self, metadata: Any, results: Any) -> None:
        """Each file describes itself."""


def _apart(tensors: Tensors) -> Tensors:
    """safetensors takes contiguous tensors, of which no two share a storage."""
    found, storages = {}, set()
    for name, tensor in tensors.items():
        own = tensor.detach().cpu().contiguous()
        found[name] = own.clone() if own.untyped_storage().data_ptr() in storages else own
        storages.add(own.untyped_storage().data_ptr())
    return found


class _OnlyShards(FileSystem):
    """A copy may bring other files along, as macOS's `._rank-0-of-2.safetensors`."""

    def ls(self, path: str | os.PathLike[str]) -> list[str]:
        return [file for file in super().ls(path) if _FILE.fullmatch(Path(file).name)]


class _Reader(HuggingFaceStorageReader):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.fs = _OnlyShards()

    def read_metadata(self) -> Any:
        return self._metadata

    @cached_property
    def _metadata(self) -> Any:
        return super().read_metadata()


@contextlib.contextmanager
def _quiet_about_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
