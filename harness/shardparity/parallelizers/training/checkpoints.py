"""Sharded checkpoints. They load under any plan, or none."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardparity.config.training import Training
from shardparity.parallelizers.training import shard_files, step_folders
from shardparity.parallelizers.training.merged import mergeable, own_buffers, save_merged
from shardparity.parallelizers.training.optimizer import State, is_by_element
from shardparity.system.errors import UnsupportedError, UsageError, one_line, some_of
from shardparity.tensors.weights import Weights, buffers_of, laid_out_like, local

# Before the name of a part of the state that is a Python number.
_PLAIN = "number:"
# A save in the background must not share a group with the training that goes on.
_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Checkpoints:
    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self._is_first = not weights.distributed or dist.get_rank() == 0
        self._writing: Future[None] | None = None
        self._latest: Path | None = None

    @torch.no_grad()
    def save(self, folder: Path, state: State, progress: Mapping[str, Any], training: Training) -> Path:
        self.wait()
        place = folder.absolute() / f"step-{progress['steps']}"
        if place == self._latest:
            return place
        with self._weights.raising_on_every_rank():
            if self._is_first:
                step_folders.begin(place)
        if training.save_merged and mergeable(self._model, self._weights) is not None:
            save_merged(self._model, self._weights, place)
        tensors = self._tensors_to_save(state)
        # Files of two saves fit each other, and would load as a model that never was.
        save_id = self._weights.from_every_rank(uuid.uuid4().hex)[0]
        files, progress = place / step_folders.SHARDS, {**progress, "save_id": save_id}
        with _explained(f"cannot write {place}", "free some space, or choose another folder"):
            shards = shard_files.write(tensors, files, save_id, self._group(), training.save_async)

        def finish() -> None:
            if shards:
                shards.result()
            if self._is_first:
                step_folders.complete(place, progress, training.keep_checkpoints)

        # In a thread, so that a checkpoint counts as soon as it is written, and outlives a crash after that.
        finisher = ThreadPoolExecutor(1)
        self._writing, self._latest = finisher.submit(finish), place
        finisher.shutdown(wait=False)
        if not training.save_async:
            self.wait()
        return place

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            place, self._latest = self._latest, None
            with self._weights.raising_on_every_rank():
                if error := writing.exception():
                    raise UsageError(
                        f"cannot write {place}: {one_line(error)}; free some space, or choose another folder"
                    )
            self._latest = place

    @torch.no_grad()
    def load(self, folder: Path, optimizer: str) -> tuple[State, dict[str, Any]]:
        """Fills the model, and returns the optimizer's state and the progress."""
        self.wait()
        folder, progress = step_folders.find_latest(folder)
        if progress["optimizer"] != optimizer and {progress["optimizer"], optimizer} != {"adam", "adamw"}:
            raise UsageError(
                f"{folder} has the state of {progress['optimizer']}, not {optimizer}; resume with that one"
            )
        with self._reading(folder):
            files = shard_files.Stored(folder / step_folders.SHARDS, progress.get("save_id"))
        stored, weights, held = files.entries, self._weights, self._weights.held
        buffers = {f"buffer/{name}": each for name, each in buffers_of(self._model).items()}
        wrong = [name for name in held if getattr(stored.get(f"weight/{name}"), "size", None) != self._shape(name)]
        wrong += sorted({key.removeprefix("weight/") for key in stored if key.startswith("weight/")} - weights.names)
        if wrong := [name for names in weights.from_every_rank(wrong) for name in names]:
            raise UsageError(
                f"{folder} and this model differ in {some_of(wrong)}; load it into the model that saved it"
            )

        tensors, numbers = {key: each for key, each in buffers.items() if key in stored}, set()
        for key, entry in stored.items():
            kind, name = key.split("/", 1)
            if kind != "buffer" and name in held:
                if kind == "step" or entry.size != self._shape(name):
                    numbers.add(key)
                if key not in numbers and self._is_portable(name):
                    tensors[key] = laid_out_like(held[name], torch.empty_like(local(held[name])))
                else:
                    tensors[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
        with self._reading(folder):
            # One kind at a time, since all that is read stays mapped until the call ends.
            for kind in {key.partition("/")[0] for key in tensors}:
                files.fill({key: each for key, each in tensors.items() if key.startswith(f"{kind}/")})
        self._latest = folder.absolute()

        state: State = {}
        for key in tensors.keys() - buffers.keys():
            kind, name = key.split("/", 1)
            own = tensors[key] if key in numbers or self._is_portable(name) else weights.own_part(name, tensors[key])
            if kind.startswith(_PLAIN):
                state.setdefault(name, {})[kind.removeprefix(_PLAIN)] = own.item()
            elif kind == "weight":
                local(held[name]).copy_(local(own))
            else:
                state.setdefault(name, {})[kind] = own
        return state, progress

    def _tensors_to_save(self, state: State) -> dict[str, torch.Tensor]:
        kinds: dict[str, dict[str, Any]] = {
            "weight": {name: laid_out_like(each, local(each).detach()) for name, each in self._weights.held.items()}
        }
        tensors, others = {}, []
        for name, kept in state.items():
            for kind, value in kept.items():
                if is_by_element(kind, value, self._weights.held[name]):
                    kinds.setdefault(kind, {})[name] = value
                elif isinstance(value, int | float):
                    tensors[f"{_PLAIN}{kind}/{name}"] = torch.from_numpy(np.array(value))
                elif isinstance(value, torch.Tensor) and not value.ndim:
                    tensors[f"{kind}/{name}"] = local(value)
                elif value is not None:
                    others.append(f"{kind} of {name}")
        if others := [each for rank in self._weights.from_every_rank(others) for each in rank]:
            raise UnsupportedError(
                f"a checkpoint holds an optimizer's numbers, and its tensors of a weight's shape, but not {others[0]}"
            )
        awkward = [name for name in self._weights.held if not self._is_portable(name)]
        for kind in sorted({kind for rank in self._weights.from_every_rank(list(kinds)) for kind in rank}):
            own = kinds.get(kind, {})
            own |= self._weights.whole({name: own[name] for name in awkward if name in own}, only=awkward)
            tensors |= {f"{kind}/{name}": tensor for name, tensor in own.items()}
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

    def _group(self) -> Any:
        if not self._weights.distributed:
            return None
        if dist.group.WORLD not in _GROUPS:
            _GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo")
        return _GROUPS[dist.group.WORLD]

    @contextlib.contextmanager
    def _reading(self, folder: Path) -> Iterator[None]:
        with self._weights.raising_on_every_rank(), _explained(f"{folder} is damaged", "load an earlier step"):
            yield


@contextlib.contextmanager
def _explained(what: str, suggestion: str) -> Iterator[None]:
    try:
        yield
    except shard_files.DamageError as error:
        raise UsageError(f"{what}: {error}; {suggestion}") from None
    except (CheckpointException, OSError, EOFError, SafetensorError) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        raise UsageError(f"{what}: {one_line(cause, 160)}; {suggestion}") from error
