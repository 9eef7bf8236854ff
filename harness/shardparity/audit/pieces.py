"""The part of a tensor that one rank holds, and what is kept of it."""

import ctypes
import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

SAMPLE = 2048
_CHUNK = 2**18


class UnjudgeableError(Exception):
    """The audit cannot follow what the script does. The message is the reason for a skip."""


@dataclass(frozen=True)
class Region:
    shape: tuple[int, ...]
    """Of the whole tensor."""
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    is_flat: bool = False
    """A range of the flattened tensor."""

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Region":
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))

    @classmethod
    def flat(cls, shape: tuple[int, ...], start: int, size: int) -> "Region":
        return cls.whole(shape) if size == math.prod(shape) else cls(tuple(shape), (start,), (size,), True)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_whole(self) -> bool:
        return self.numel == math.prod(self.shape)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        ranges = tuple(slice(start, start + size) for start, size in zip(self.starts, self.sizes, strict=True))
        return (whole.view(-1) if self.is_flat else whole)[ranges]


class Local(NamedTuple):
    """A plain tensor, and its place."""

    values: torch.Tensor
    region: Region
    addends: tuple[int, ...] = ()
    """The ranks whose values have yet to be added up, as those of a partial DTensor."""


@dataclass(frozen=True)
class Piece:
    region: Region
    sample: torch.Tensor
    digest: str = ""
    """Also the name of the file, if the values are stored."""
    addends: tuple[int, ...] = ()
    norm: float = math.nan
    rounded_norm: float = math.nan
    """As torch computes it in the tensor's own dtype."""


def sample_of(values: torch.Tensor, count: int = SAMPLE) -> torch.Tensor:
    """Evenly spread, with the first element and the last."""
    flat = values.reshape(-1)
    if len(flat) > count:
        flat = flat[torch.arange(count, device=flat.device) * (len(flat) - 1) // (count - 1)]
    return flat.to("cpu", copy=True)


def are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one.nan_to_num(), other.nan_to_num())


def chunks(values: torch.Tensor) -> Iterator[torch.Tensor]:
    """In float64, without a second copy of a large tensor."""
    return (chunk.double() for chunk in values.reshape(-1).split(_CHUNK))


def norm_of(values: torch.Tensor, order: float = 2) -> float:
    if not values.numel():
        return 0.0
    norms = [torch.linalg.vector_norm(chunk, order) for chunk in chunks(values)]
    return float(torch.linalg.vector_norm(torch.stack(norms), order))


def digest_of(values: torch.Tensor) -> str:
    values = values.cpu().contiguous()
    return hashlib.sha256(_memory(values)).hexdigest()[:32]


def _memory(values: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * values.nbytes).from_address(values.data_ptr()) if values.numel() else b"")


def sampled(local: Local) -> Piece:
    return Piece(local.region, sample_of(local.values), addends=local.addends)


def measured(local: Local, order: float) -> Piece:
    rounded = float(torch.linalg.vector_norm(local.values, order)) if local.values.numel() else 0.0
    return replace(sampled(local), norm=norm_of(local.values, order), rounded_norm=rounded)


def has_changed(before: Piece, after: Piece) -> bool:
    """Of two that were measured. The norm shows a change in an element that the sample lacks."""
    return not are_same(before.sample, after.sample) or before.norm < after.norm or before.norm > after.norm


class Store:
    """Files are named by their content, so what replicas share, or a step leaves as it was, is written once."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def put(self, local: Local, keep: bool) -> Piece:
        values = local.values.cpu().contiguous()
        path = self._folders[0] / digest_of(values)
        if keep and values.numel() > SAMPLE and not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(_memory(values))
            partial.replace(path)
        return Piece(local.region, sample_of(values), path.name, local.addends)

    def get(self, piece: Piece) -> torch.Tensor:
        """Mapped privately, so that it may be written to."""
        region = piece.region
        if region.numel <= SAMPLE:
            return piece.sample.clone().view(region.sizes)
        for path in (folder / piece.digest for folder in self._folders):
            if piece.digest and path.exists():
                return torch.from_file(str(path), False, region.numel, dtype=piece.sample.dtype).view(region.sizes)
        raise UnjudgeableError("this needs whole tensors, and the model is too large for them to be kept")
