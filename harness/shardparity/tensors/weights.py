"""A split model's weights, under the names and in the shapes of the unsplit model's."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from shardparity.tensors.gathering import all_to_host, from_every_rank
from shardparity.tensors.host import full_tensor

_LARGE = 2**17
Item = TypeVar("Item")
UNSPLIT_PATH = "_shardparity_path"
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclass(frozen=True)
class Shard:
    """Which part of an unsplit weight a plain tensor holds. Any entries past `indices` are padding."""

    name: str
    """The weight's name in the unsplit model."""
    axis: int | None = None
    """The axis along which the weight is cut, or None if the tensor holds all of it."""
    indices: Sequence[int] = ()
    """The entries along that axis that the tensor holds."""


@dataclass(frozen=True)
class Place:
    """Where in the unsplit model a rank's weight belongs. A DTensor counts as its whole."""

    name: str
    axis: int | None = None
    """None for the whole of that weight."""
    indices: tuple[int, ...] = ()
    length: int = 0


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def mark_paths(model: nn.Module) -> None:
    """Before a split, so that its modules are still known once they are wrapped, moved or renumbered."""
    for path, module in model.named_modules():
        vars(module)[UNSPLIT_PATH] = path


def unsplit_name(model: nn.Module, name: str) -> str:
    """Of a buffer. A module that stands in several places goes by the first."""
    path, _, own = name.rpartition(".")
    marked = vars(model.get_submodule(path)).get(UNSPLIT_PATH)
    return plain_name(name) if marked is None else f"{marked}.{own}".lstrip(".")


def buffers_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {unsplit_name(model, name): buffer for name, buffer in model.named_buffers(remove_duplicate=False)}


def local(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def laid_out_like(weight: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """`own` has the shape of this rank's part of the weight."""
    if not isinstance(weight, DTensor):
        return own
    if own.dtype == weight.dtype and not own.requires_grad:
        # from_local works the same description out again, which takes longer than a small tensor's step.
        return DTensor(own, weight._spec, requires_grad=False)
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


class Weights:
    """Collective, where the model is `distributed`."""

    def __init__(self, model: nn.Module, places: Mapping[str, Place], distributed: bool) -> None:
        self._model, self.distributed = model, distributed
        self._names = {name: places.get(name, Place(plain_name(name))) for name, _ in model.named_parameters()}
        self.places = {place.name: place for place in self._names.values()}
        self.reshard()
        self.held = {self._names[name].name: weight for name, weight in model.named_parameters()}
        everywhere = self.from_every_rank({name: place.axis for name, place in self.places.items()})
        self.names = {name for rank in everywhere for name in rank}
        """Of the weights that any rank holds."""
        self._has_pieces = any(axis is not None for rank in everywhere for axis in rank.values())

    @contextlib.contextmanager
    def raising_on_every_rank(self) -> Iterator[None]:
        """What one rank raises within, all raise, so that none waits for it in a later collective."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if first := next(filter(None, self.from_every_rank(failure)), None):
            raise failure or first

    def from_every_rank(self, item: Item) -> list[Item]:
        return from_every_rank(item) if self.distributed else [item]

    def copies(self, names: list[str]) -> dict[str, int]:
        """On how many ranks the very elements that this rank has of each weight are named."""
        held = self.held
        keys = {name: (self.places[name], _coordinates(held[name])) for name in names}
        counts = Counter(key for rank in self.from_every_rank(list(keys.values())) for key in rank)
        return {name: counts[key] for name, key in keys.items()}

    def whole(self, values: Mapping[str, Any], only: Collection[str] | None = None) -> dict[str, torch.Tensor | None]:
        """Tensors that are laid out like the weights, whole and on the CPU. Of copies, each rank keeps its own."""
        given = {name: values.get(name) for name in self.held if only is None or name in only}
        # Every rank takes part, so that a tensor which one of them lacks is a finding and not a hang.
        whole = all_to_host({name: _dense(value, self.held[name]) for name, value in given.items()})
        gathered = {name: None if value is None else whole[name] for name, value in given.items() if name in values}
        return self._with_others_pieces(gathered) if self._has_pieces else gathered

    def each_whole(
        self, values: Mapping[str, Any], keep: Callable[[str, torch.Tensor], Item]
    ) -> dict[str, Item | None]:
        """What `keep` makes of each whole tensor. A large one is only lent to it, and must not be kept."""
        large = [name for name, weight in self.held.items() if weight.numel() > _LARGE and not self._has_pieces]
        small = self.whole(values, only=self.held.keys() - large)
        kept = {name: None if each is None else keep(name, each) for name, each in small.items()}
        for name in large:
            whole = full_tensor(_dense(values.get(name), self.held[name])).detach().cpu()
            if name in values:
                kept[name] = None if values[name] is None else keep(name, whole)
        return {name: kept[name] for name in self.held if name in kept}

    def own_part(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        place, weight = self.places[name], self.held[name]
        piece = whole
        if place.axis is not None:
            piece = whole.new_zeros(weight.shape)
            _without_padding(piece, place).copy_(whole.index_select(place.axis, torch.tensor(place.indices).long()))
        if isinstance(weight, DTensor):
            return distribute_tensor(piece, weight.device_mesh, weight.placements, src_data_rank=None).to_local()
        return piece.to(weight.device)

    def _with_others_pieces(self, gathered: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
        places = {name: self.places[name] for name in gathered if self.places[name].axis is not None}
        own = [(place, gathered[name]) for name, place in places.items()]
        pieces = [*(piece for rank in self.from_every_rank(own) for piece in rank), *own]
        for name, place in places.items():
            parts = [(where, part) for where, part in pieces if where.name == name and part is not None]
            if place.axis is not None and parts and (gathered[name] is not None or not place.indices):
                shape = [place.length if axis == place.axis else size for axis, size in enumerate(parts[0][1].shape)]
                whole = gathered[name] = parts[0][1].new_full(shape, torch.nan)
                for where, part in parts:
                    whole.index_copy_(place.axis, torch.tensor(where.indices).long(), _without_padding(part, where))
        return gathered

    def reshard(self) -> None:
        for module in self._model.modules():
            # After a forward pass alone, FSDP2 may have left a weight's gathered copy in its place.
            if isinstance(module, FSDPModule):
                module.reshard()


def _dense(value: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor:
    if value is None:
        return torch.zeros_like(weight) if isinstance(weight, DTensor) else weight.new_zeros(())
    return value.to_dense() if value.is_sparse else value


def _without_padding(piece: torch.Tensor, place: Place) -> torch.Tensor:
    return piece.narrow(place.axis or 0, 0, len(place.indices))


def _coordinates(weight: torch.Tensor) -> tuple[int, ...]:
    if not isinstance(weight, DTensor):
        return ()
    coordinates = zip(weight.device_mesh.get_coordinate() or (), weight.placements, strict=True)
    return tuple(coordinate for coordinate, placement in coordinates if not placement.is_replicate())
