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

from safetensors.torch import save_file
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
from torch.distributed.checkpoint.planner import SavePlan
from torch.futures import Future

from shardparity.parallelizers.training.shard_plans import ALL, LoadPlanner, SavePlanner, Tensors
from shardparity.parallelizers.training.weights import local

_FILE = re.compile(r"rank-\d+-of-(\d+)\.safetensors")


def write(tensors: Tensors, folder: Path, group: Any, in_background: bool) -> Any:
    """Collective, unless `group` is None. In the background, it returns a future."""
    save: Any = state_dict_saver.async_save if in_background else state_dict_saver.save
    how = {"storage_writer": _Writer(folder), "planner": SavePlanner()}
    with _quiet_about_one_process():
        future = save({ALL: tensors}, **how, process_group=group, no_dist=group is None)
    return future if in_background else None


class Stored:
    """Each rank reads what it needs by itself."""

    def __init__(self, folder: Path, is_pickled: bool) -> None:
        if not is_pickled:
            _require_every_file(folder)
        self._reader: Any = (_PickledReader if is_pickled else _Reader)(str(folder))
        self.entries: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        """By name, each tensor's `size` and `properties.dtype`."""
        for name, entry in self.entries.items():
            # torch would leave a gap as it finds it.
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) < math.prod(entry.size):
                raise EOFError(f"a part of {name} is missing")

    def fill(self, tensors: Tensors) -> None:
        with _quiet_about_one_process():
            state_dict_loader.load({ALL: tensors}, storage_reader=self._reader, planner=LoadPlanner(), no_dist=True)


def _require_every_file(folder: Path) -> None:
    counts = [int(match[1]) for path in folder.iterdir() if (match := _FILE.fullmatch(path.name))]
    if set(counts) != {len(counts)}:
        raise EOFError(f"it has {len(counts)} of {max(counts, default='its')} files of shards")


class _Writer(FileSystemWriter):
    """In the layout that torch's HuggingFaceStorageReader reads. Its own writer fails on tied or strided tensors."""

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [
            dataclasses.replace(plan, storage_data=f"rank-{rank}-of-{len(plans)}.safetensors")
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: Any) -> Future[list[Any]]:
        places = {name: {"saved_offsets": offsets} for name, (offsets, _) in plan.planner_data.items()}
        tensors = _apart({name: local(planner.state_dict[name]) for name in places})
        path = Path(self.path, plan.storage_data)
        save_file(tensors, path, {"format": "pt", "DCP_SHARDING_INFO": json.dumps(places)})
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


class _ReadingOnce:
    def read_metadata(self) -> Any:
        return self._metadata

    @cached_property
    def _metadata(self) -> Any:
        return super().read_metadata()  # type: ignore[misc]


class _Reader(_ReadingOnce, HuggingFaceStorageReader): ...


class _PickledReader(_ReadingOnce, FileSystemReader): ...


@contextlib.contextmanager
def _quiet_about_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
