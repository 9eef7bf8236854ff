"""Sharded checkpoints, on torch.distributed.checkpoint. They load under any plan, or none.

A folder holds one `step-N` for each checkpoint that is kept, and gets that name only once it is complete.
"""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import filesystem, state_dict_loader, state_dict_saver
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardparity.core.errors import UsageError, some_of
from shardparity.parallelizers.training.merged import own_buffers, save_merged
from shardparity.parallelizers.training.optimizer import State
from shardparity.parallelizers.training.weights import Weights, local, plain_name

SCHEMA = 1
_PROGRESS, _SHARDS = "progress.json", "shards"
_STEP = re.compile(r"step-(\d+)")
# A save in the background must not share a group with the training that goes on.
_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Checkpoints:
    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self._is_first = not weights.distributed or dist.get_rank() == 0
        self._finish: Callable[[], None] | None = None

    def save(
        self, folder: Path, state: State, progress: Mapping[str, Any], keep: int, merged: bool, in_background: bool
    ) -> Path:
        self.wait()
        final = folder / f"step-{progress['steps']}"
        partial = final.with_suffix(".partial")
        self._on_first_rank(lambda: _start(partial, {"schema": SCHEMA, **progress}))
        if merged:
            save_merged(self._model, self._weights, partial)
        tensors = self._tensors_to_save(state)
        writing: Any = None
        if in_background:
            writing = state_dict_saver.async_save(tensors, checkpoint_id=partial / _SHARDS, **self._ranks())
        else:
            state_dict_saver.save(tensors, checkpoint_id=partial / _SHARDS, **self._ranks())

        def finish() -> None:
            if writing:
                writing.result()
            self._on_first_rank(lambda: _complete(partial, final, keep))

        self._finish = finish
        if not in_background:
            self.wait()
        return final

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish:
            finish()

    @torch.no_grad()
    def load(self, folder: Path) -> tuple[State, dict[str, Any]]:
        """Fills the model, and returns the optimizer's state and the progress."""
        self.wait()
        folder, progress = _find(folder)
        stored = filesystem.FileSystemReader(folder / _SHARDS).read_metadata().state_dict_metadata
        weights, held = self._weights, self._weights.held
        buffers = {
            f"buffer/{plain_name(name)}": each for name, each in self._model.named_buffers(remove_duplicate=False)
        }
        wrong = [name for name in held if getattr(stored.get(f"weight/{name}"), "size", None) != self._shape(name)]
        if wrong := [name for names in weights.from_every_rank(wrong) for name in names]:
            raise UsageError(
                f"{folder} lacks {some_of(wrong)}, or has other shapes; load it into the model that saved it"
            )

        tensors = {key: each for key, each in buffers.items() if key in stored}
        for key, entry in stored.items():
            kind, name = key.split("/", 1)
            if kind != "buffer" and name in held:
                as_it_is = kind != "step" and self._is_portable(name)
                described: Any = entry
                whole = (described.size, described.properties.dtype)
                tensors[key] = torch.empty_like(held[name]) if as_it_is else torch.empty(whole[0], dtype=whole[1])
        state_dict_loader.load(tensors, checkpoint_id=folder / _SHARDS, **self._ranks())

        state: State = {}
        for key in tensors.keys() - buffers.keys():
            kind, name = key.split("/", 1)
            own = tensors[key] if kind == "step" or self._is_portable(name) else weights.own_part(name, tensors[key])
            if kind == "weight":
                local(held[name]).copy_(local(own))
            else:
                state.setdefault(name, {})[kind] = own
        return state, progress

    def _tensors_to_save(self, state: State) -> dict[str, torch.Tensor]:
        kinds: dict[str, dict[str, Any]] = {"weight": dict(self._weights.held)}
        for name, kept in state.items():
            for kind, tensor in kept.items():
                kinds.setdefault(kind, {})[name] = tensor
        tensors = {f"step/{name}": step for name, step in kinds.pop("step", {}).items()}
        awkward = [name for name in self._weights.held if not self._is_portable(name)]
        for kind in sorted({kind for rank in self._weights.from_every_rank(list(kinds)) for kind in rank}):
            own = kinds.get(kind, {})
            own |= self._weights.whole({name: own[name] for name in awkward if name in own}, only=awkward)
            tensors |= {f"{kind}/{name}": tensor.detach() for name, tensor in own.items()}
        # Replicas differ in their batch statistics. As under DDP, the first one's count.
        buffers = own_buffers(self._model)
        names = self._weights.from_every_rank(list(buffers))
        earlier = {name for rank in names[: dist.get_rank() if len(names) > 1 else 0] for name in rank}
        return tensors | {f"buffer/{name}": buffers[name] for name in buffers.keys() - earlier}

    def _is_portable(self, name: str) -> bool:
        """The format takes one box from each rank. Any other part, as of a fused weight, is saved from the whole."""
        weight = self._weights.held[name]
        placements = weight.placements if isinstance(weight, DTensor) else ()
        return self._weights.places[name].axis is None and all(type(each) in (Shard, Replicate) for each in placements)

    def _shape(self, name: str) -> torch.Size:
        place, shape = self._weights.places[name], self._weights.held[name].shape
        return torch.Size(place.length if axis == place.axis else size for axis, size in enumerate(shape))

    def _ranks(self) -> dict[str, Any]:
        if not self._weights.distributed:
            return {"no_dist": True}
        if dist.group.WORLD not in _GROUPS:
            _GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo")
        return {"process_group": _GROUPS[dist.group.WORLD]}

    def _on_first_rank(self, action: Callable[[], None]) -> None:
        failure = None
        try:
            if self._is_first:
                action()
        except OSError as error:
            failure = f"cannot write the checkpoint at {error.filename}: {error.strerror}; choose another folder"
        if failure := self._weights.from_every_rank(failure)[0]:
            raise UsageError(failure)


def _start(partial: Path, progress: Mapping[str, Any]) -> None:
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    (partial / _PROGRESS).write_text(json.dumps(progress))


def _complete(partial: Path, final: Path, keep: int) -> None:
    if (final / _PROGRESS).is_file():
        shutil.rmtree(final)
    partial.rename(final)
    # Those of later steps are from a run that was left behind, and are not this one's to remove.
    kept = _kept(final.parent)
    for old in kept[: kept.index(final) + 1][:-keep]:
        shutil.rmtree(old)


def _kept(folder: Path) -> list[Path]:
    found = {int(match[1]): path for path in folder.glob("step-*") if (match := _STEP.fullmatch(path.name))}
    return [path for _, path in sorted(found.items()) if (path / _PROGRESS).is_file()]


def _find(folder: Path) -> tuple[Path, dict[str, Any]]:
    found = [folder] if (folder / _PROGRESS).is_file() else _kept(folder)
    if not found:
        raise UsageError(f"{folder} holds no checkpoint; give the folder that save() was given, or a step-N in it")
    try:
        progress = json.loads((found[-1] / _PROGRESS).read_bytes())
        schema = progress["schema"]
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{found[-1] / _PROGRESS} is damaged; load an earlier step") from None
    if schema != SCHEMA:
        raise UsageError(f"{found[-1]} is a checkpoint of schema {schema}; upgrade shardparity to load it")
    return found[-1], progress
